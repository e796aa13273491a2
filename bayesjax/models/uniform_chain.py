"""`run_chain` for kernels that take a fixed array of uniform variates in place of a key."""

from collections.abc import Callable

import numpy as np
from jax import Array

from bayesjax.engine.chains import run_chain
from bayesjax.numerics import variates


def run_uniform_chain[State, Info](
    key: Array,
    kernel: Callable[[Array, State], tuple[State, Info]],
    state: State,
    step_count: int,
    *shape: int,
) -> tuple[State, Info]:
    """Apply ``kernel(uniforms, state)`` with `uniforms` of `shape`. Return the last state and stacked infos.

    The variates of all steps are drawn at once. The keys of `run_chain` are then unused, so JAX's generator,
    which is slow to compile, is eliminated.
    """
    uniforms = variates.uniform(key, step_count, *shape)

    def take_step(_: Array, carry: tuple[Array, State]) -> tuple[tuple[Array, State], Info]:
        index, state = carry
        state, info = kernel(uniforms[index], state)
        return (index + 1, state), info

    (_, state), infos = run_chain(key, take_step, (np.uint32(0), state), step_count, lambda _, info: info)
    return state, infos
