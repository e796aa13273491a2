"""Control flow written once for eager and traced calls.

Eagerly these are Python statements, so a branch that is not taken is never compiled.
"""

import functools
from collections.abc import Callable, Hashable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from bayesjax.numerics.types import Boolean, PyTree

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under jit, vmap, grad or any other transformation."""
    return get_opaque_trace_state() != _EAGER


def is_concrete(*values: PyTree) -> bool:
    """Whether none of the values is being traced, so that they can be inspected."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def get_array_module() -> ModuleType:
    """NumPy outside a trace, where each new JAX operation would compile; JAX's NumPy inside one."""
    return jnp if is_tracing() else np


def copy_to_host[State](state: State) -> State:
    """Outside a trace, convert a pytree to NumPy, so that indexing and comparing it compile nothing."""
    return state if is_tracing() else jax.tree.map(np.asarray, state)


def run_while[State](
    condition: Callable[[State], Boolean | bool], body: Callable[[State], State], state: State
) -> State:
    """Apply `body` while `condition` holds."""
    if is_tracing():
        return jax.lax.while_loop(condition, body, state)
    while condition(state := copy_to_host(state)):
        state = body(state)
    return state


def run_if[State](condition: Boolean | bool, body: Callable[[State], State], state: State) -> State:
    """Apply `body` if `condition` holds. Unlike `cond`, under vmap it is skipped when no element needs it."""
    if is_concrete(condition):
        return copy_to_host(body(state)) if condition else state
    return jax.lax.while_loop(
        lambda pair: pair[0], lambda pair: (jnp.array(False), body(pair[1])), (condition, state)
    )[1]


def select_tree[State](condition: Boolean | bool, if_true: State, if_false: State) -> State:
    """Choose between two pytrees of one structure."""
    if not is_tracing():
        return if_true if condition else if_false
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)


def is_only_differentiated(*values: PyTree) -> bool:
    """Whether the values are traced by `grad` or `jvp` alone, under which their primals are concrete."""
    return not is_concrete(values) and is_concrete(jax.lax.stop_gradient(values))


def call_without_gradient[State](
    function: Callable[..., State], *args: PyTree, **settings: Hashable
) -> State:
    """Call `function` on arrays that no derivative passes through.

    Under `grad` alone the values are known, so it runs eagerly. Otherwise a trace gets one cached program.
    """
    if not is_tracing():
        return function(*args, **settings)
    constants = jax.lax.stop_gradient(args)
    if not is_only_differentiated(args):
        return _compile(function, tuple(settings))(*constants, **settings)
    with jax.core.eval_context():
        return function(*constants, **settings)


@functools.cache
def _compile[State](function: Callable[..., State], settings: tuple[str, ...]) -> Callable[..., State]:
    return jax.jit(function, static_argnames=settings)


def make_placeholder[State](function: Callable[..., State], *args: PyTree) -> State:
    """Return zeros in the shape of a function's result, as the initial value of a loop."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *args))
