"""The driver of every Markov chain."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from bayesjax.core.status import Status
from bayesjax.engine.result import MethodResult
from bayesjax.engine.stopping import Progress
from bayesjax.engine.thresholds import MAX_RHAT
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import Boolean, PyTree, Real

type Kernel = Callable[[Array, PyTree], tuple[PyTree, PyTree]]
type Recorder = Callable[[PyTree, PyTree], PyTree]

# The variance between chain means, over the variance within chains, at which R-hat reaches its limit.
MAX_BETWEEN_CHAIN_VARIANCE = MAX_RHAT**2 - 1
# A larger error of a log estimate is not linear in the chains' means, so it cannot be relied on.
MAX_CHAIN_STDERR = 0.1


def run_chain(
    key: Array, kernel: Kernel, state: PyTree, num_steps: int, record: Recorder = lambda state, info: state
) -> tuple[PyTree, PyTree]:
    """Apply a ``(key, state) -> (state, info)`` kernel. Return the last state and the stacked records."""

    def run_step(state: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        state, info = kernel(key, state)
        return state, record(state, info)

    return jax.lax.scan(run_step, state, jax.random.split(key, num_steps))


def run_chains(
    key: Array, kernel: Kernel, states: PyTree, num_steps: int, record: Recorder = lambda state, info: state
) -> tuple[PyTree, PyTree]:
    """`run_chain` over the leading axis of `states`. Records have shape ``(chain, step, ...)``."""
    keys = jax.random.split(key, len(jax.tree.leaves(states)[0]))
    return jax.vmap(lambda key, state: run_chain(key, kernel, state, num_steps, record))(keys, states)


def get_chain_progress(
    result: MethodResult, step_count: Real, next_step_count: Real, is_setup_ok: Boolean
) -> Progress:
    """Return the `Progress` of chains whose estimate is `result`, after a warm-up or a proposal fit.

    More steps may resolve any failure of `result` except NAN_DENSITY, and none of the setup.
    """
    is_nan = get_array_module().equal(result.status, np.int32(Status.NAN_DENSITY))
    return Progress(result.stderr, step_count, next_step_count, ~result.is_ok, is_nan | ~is_setup_ok)
