"""The decorator of public functions, which sets the precision, converts results to NumPy and warns."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from itertools import chain, repeat
from typing import cast

import jax
import numpy as np

from bayesjax.core.status import Status
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.precision import full_precision
from bayesjax.numerics.shared_programs import limit_compiled_code
from bayesjax.numerics.types import PyTree
from bayesjax.numerics.variates import PRNG_IMPLEMENTATION, convert_key, is_typed_key


class EvidenceWarning(UserWarning):
    """A result is unreliable, or less precise than requested."""


def entry_point[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Outside a trace, run in float64, return NumPy values, and warn if the result's `status` is a failure.

    Library code calls ``unwrap_entry_point(function)`` where it handles a failure itself.
    """
    argument_names = function.__code__.co_varnames[: function.__code__.co_argcount]

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        is_traced = is_tracing()
        prepare = functools.partial(
            _prepare_argument, only_tracers=getattr(function, "retraces_model", False)
        )
        # Seeds are kept as raw words, which JAX reads with the default implementation.
        with (
            full_precision(float64=not is_traced and jax.default_backend() != "tpu"),
            jax.default_prng_impl(PRNG_IMPLEMENTATION),
        ):
            positional = [
                prepare(name, x) for name, x in zip(chain(argument_names, repeat("")), args, strict=False)
            ]
            keywords = {name: prepare(name, value) for name, value in kwargs.items()}
            if not is_traced:
                arguments = [*positional, *keywords.values()]
                limit_compiled_code({x.signature for x in arguments if hasattr(x, "share_programs")})
            result: PyTree = function(*positional, **keywords)  # type: ignore[arg-type, call-arg]
            if is_traced:
                return result
            result = _convert_to_numpy(result)
        status = getattr(result, "status", None)
        if status is None:
            return result
        for code in np.setdiff1d(status, [Status.OK, Status.APPROXIMATION]):
            count = f" in {np.sum(status == code)} of {np.size(status)}" if np.ndim(status) else ""
            message = f"{function.__name__}: {Status(code).name}{count}. {Status(code).advice}"
            warnings.warn(message, EvidenceWarning, stacklevel=2)
        if np.ndim(status) == 0 and dataclasses.is_dataclass(result):
            object.__setattr__(result, "status", Status(int(status)))
        return result

    return wrapper


def unwrap_entry_point[Function](function: Function) -> Function:
    """Return the function that `entry_point` decorates. For a method, pass it unbound."""
    return cast(Function, vars(function)["__wrapped__"])


def retraces_model[Function](function: Function) -> Function:
    """Mark an entry point that returns its model or changes its shapes, and so needs its Python functions."""
    vars(function)["retraces_model"] = True
    return function


def _prepare_argument(name: str, value: PyTree, only_tracers: bool) -> PyTree:
    if name == "key":
        return convert_key(value)
    return value.share_programs(only_tracers) if hasattr(type(value), "share_programs") else value


def _convert_to_numpy(value: PyTree) -> PyTree:
    # Plain dicts are traversed here, because jax.tree would sort their keys.
    if type(value) is dict:
        return {name: _convert_to_numpy(item) for name, item in value.items()}
    # A Python bool is converted too, because `~` on it is integer negation.
    if not isinstance(value, jax.Array | np.ndarray | bool):
        leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: type(node) is dict)
        return (
            value
            if leaves and leaves[0] is value
            else jax.tree.unflatten(structure, map(_convert_to_numpy, leaves))
        )
    return value if is_typed_key(value) else np.asarray(value)[()]
