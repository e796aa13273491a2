"""Fallbacks that a trace does not compile, and that run on the host for the inputs that need them."""

from collections.abc import Callable, Hashable

import jax

from bayesjax.numerics.control import is_concrete, run_if
from bayesjax.numerics.host_callback import call_on_host
from bayesjax.numerics.types import Boolean, PyTree


def detach[Value](value: Value) -> Value:
    """`stop_gradient`, which for concrete values is skipped, because it would copy them to the device."""
    return value if is_concrete(value) else jax.lax.stop_gradient(value)


def run_fallback_if[Result](
    is_needed: Boolean | bool,
    fallback: Callable[..., Result],
    result: Result,
    *args: PyTree,
    **settings: Hashable,
) -> Result:
    """Return ``fallback(result, *args, **settings)`` if `is_needed`, and otherwise `result`.

    `fallback` always gets concrete values, so it may branch on them, and it must return the shapes of
    `result`. The output has no derivative: a caller that needs one attaches it afterwards.
    """
    result = detach(result)
    if is_concrete(is_needed) and not is_needed:
        return result
    args = detach(args)
    if is_concrete(is_needed, result, args):
        with jax.core.eval_context():
            return fallback(result, *args, **settings)
    return _run_on_host_if(fallback, tuple(settings.items()), is_needed, result, args)


@jax.jit(static_argnums=(0, 1))
def _run_on_host_if(
    fallback: Callable[..., PyTree],
    settings: tuple[tuple[str, Hashable], ...],
    is_needed: Boolean,
    result: PyTree,
    args: PyTree,
) -> PyTree:
    def run(is_needed: Boolean, result: PyTree, args: PyTree) -> PyTree:
        # Under vmap, the elements that need no fallback get here too.
        return fallback(result, *args, **dict(settings)) if is_needed else result

    return run_if(is_needed, lambda old: call_on_host(run, old, is_needed, old, args), result)
