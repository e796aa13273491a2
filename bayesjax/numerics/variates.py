"""Random variates for the inner loops of chains.

On a CPU each use of JAX's generator is a loop of its own, which is slow to compile and to run. These hash a
counter with the key instead, and so fuse with the arithmetic around them. Use a key for one call only.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike, DTypeLike

from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import PyTree

PRNG_IMPLEMENTATION = "threefry2x32"
# Above this bound, the tail mass underflows in float32.
_FAR_TAIL_START = 10.0
_MAX_REJECTION_ITERATIONS = 32


class _RejectionState(NamedTuple):
    iteration: Array
    draws: Array
    """NaN until a candidate is accepted."""


def is_typed_key(value: object) -> bool:
    """Whether `value` is an array of PRNG keys, rather than of their raw words."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def convert_key(key: PyTree) -> PyTree:
    """Return a threefry key for one key of any implementation, and any other value unchanged."""
    if is_typed_key(key):
        return fold_in(key, 0) if key.shape == () and jax.random.key_impl(key) != PRNG_IMPLEMENTATION else key
    is_raw_key = getattr(key, "dtype", None) == np.uint32 and key.shape in ((1,), (4,))
    return fold_in(key, 0) if is_raw_key else key


@functools.cache
def get_example_key() -> jax.ShapeDtypeStruct:
    """Return the type of the keys that users' functions are given."""
    return jax.eval_shape(lambda: jax.random.key(0, impl=PRNG_IMPLEMENTATION))


def fold_in(key: Array, index: ArrayLike) -> Array:
    """Derive a new key for each `index`, which JAX's own samplers also take."""
    return jax.random.wrap_key_data(derive_seed(key, index), impl=PRNG_IMPLEMENTATION)


def split(key: Array, count: int = 2) -> Array:
    """Derive `count` new keys."""
    return jax.vmap(fold_in, (None, 0))(key, jnp.arange(count))


def uniform(key: Array, *shape: int, dtype: DTypeLike = float) -> Array:
    """Uniform draws strictly inside (0, 1), of 32 bits where the precision allows."""
    bits = derive_seed(key, jnp.arange(math.prod(shape), dtype="uint32").reshape(shape))[0]
    bit_count = min(32, jnp.finfo(jnp.result_type(dtype)).nmant)
    return ((bits >> (32 - bit_count)).astype(dtype) + 0.5) * 2.0**-bit_count


def normal(key: Array, *shape: int) -> Array:
    """Standard normal draws."""
    return to_normal(uniform(key, *shape))


def to_normal(uniforms: Array) -> Array:
    """Standard normal variates from uniform ones."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniforms - 1)


def normal_above(key: Array, lower: Array) -> Array:
    """Standard normal draws above `lower`, to single precision, at a third of the exact quantile's cost."""
    points, bound = uniform(key, *lower.shape, dtype="float32"), lower.astype("float32")
    inverted = -ndtri(points * jax.lax.erfc(jnp.minimum(bound, _FAR_TAIL_START) / math.sqrt(2)) / 2)
    # In the far tail the hazard is x + x / (x^2 + 2) to 6e-6, and its integral can be inverted.
    far_bound, shifted = jnp.maximum(bound, _FAR_TAIL_START), bound**2 + 2
    log_decrement = -jnp.log(points) * shifted / (shifted + 1)
    log_decrement += (log_decrement / shifted) ** 2
    excess = 2 * log_decrement / (jnp.sqrt(far_bound**2 + 2 * log_decrement) + far_bound)
    is_far = bound > _FAR_TAIL_START
    return jnp.maximum(jnp.where(is_far, excess, inverted) + jnp.where(is_far, lower, 0), lower)


def gamma(key: Array, shape: Array) -> Array:
    """Gamma(shape, 1) draws by the method of Marsaglia and Tsang (2000), on the whole array at once."""
    shape = jnp.asarray(shape, float)
    centre = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    tiny = jnp.finfo(shape.dtype).tiny

    def propose_draws(state: _RejectionState) -> _RejectionState:
        normal_key, uniform_key = split(fold_in(key, state.iteration))
        # A normal variate in single precision costs a third as much.
        deviate = to_normal(uniform(normal_key, *shape.shape, dtype="float32")).astype(shape.dtype)
        cube = (1 + deviate * jax.lax.rsqrt(9 * centre)) ** 3
        bound = deviate**2 / 2 + centre * (1 - cube + jnp.log(jnp.maximum(cube, tiny)))
        log_ratio = jnp.log(uniform(uniform_key, *shape.shape)) - bound
        # Given acceptance, exp(log_ratio) is an independent uniform, which converts shape + 1 to shape.
        draw = jnp.maximum(centre * cube * jnp.exp(jnp.where(shape < 1, log_ratio / shape, 0)), tiny)
        is_accepted = jnp.isnan(state.draws) & (cube > 0) & (log_ratio < 0)
        return _RejectionState(state.iteration + 1, jnp.where(is_accepted, draw, state.draws))

    def should_continue(state: _RejectionState) -> Array:
        return (state.iteration < _MAX_REJECTION_ITERATIONS) & jnp.isnan(state.draws).any()

    initial = _RejectionState(jnp.array(0), jnp.full_like(shape, jnp.nan))
    return jax.lax.while_loop(should_continue, propose_draws, initial).draws


def categorical(point: Array, weights: Array) -> Array:
    """Return the first index along axis 0 at which the cdf of `weights` reaches the uniform `point`."""
    size = len(weights)
    if size > 256 and weights.ndim == 1:
        # A cumulative sum is slow, so find the block first.
        blocks = jnp.pad(weights, (0, -size % 64)).reshape(-1, 64)
        totals = blocks.sum(1)
        block = categorical(point, totals)
        preceding_total = jnp.where(jnp.arange(len(totals)) < block, totals, 0).sum()
        block_point = jnp.clip((point * totals.sum() - preceding_total) / totals[block], 1e-9, 1 - 1e-9)
        return 64 * block + categorical(block_point, blocks[block])
    cumulative = jnp.tensordot(np.tri(size, dtype=weights.dtype), weights, 1)
    return jnp.sum(cumulative < point * cumulative[-1], 0)
