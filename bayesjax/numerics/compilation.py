"""Less compiler effort for the functions that every first call waits on."""

import functools
import os
from collections.abc import Callable
from typing import cast

import jax

from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import PyTree

_OPTION = "xla_backend_optimization_level"


def quick_jit[Function: Callable[..., PyTree]](
    function: Function, static_argnums: int | tuple[int, ...] = ()
) -> Function:
    """`jax.jit` at LLVM's first level, which on a CPU compiles sooner and runs these as fast.

    A level that is set in XLA_FLAGS takes precedence.
    """
    default = jax.jit(function, static_argnums=static_argnums)
    if _OPTION in os.environ.get("XLA_FLAGS", ""):
        return cast(Function, default)
    quick = jax.jit(function, static_argnums=static_argnums, compiler_options={_OPTION: 1})

    @functools.wraps(function)
    def call(*args: PyTree) -> PyTree:
        # Only an outermost jit may set compiler options.
        return (default if is_tracing() or jax.default_backend() != "cpu" else quick)(*args)

    return cast(Function, call)
