"""Owen-scrambled Sobol points under jit.

The scramble is a hash of the key (Burley 2020, "Practical hash-based Owen scrambling"), so any block
of any replicate can be generated independently, and nothing as slow to compile as threefry is needed.
Coordinates after the first few form a Latin hypercube.
"""

import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

NUM_REPLICATES = 32
MAX_POINTS = 2**24
# With a few hundred points, later Sobol coordinates are correlated and have more variance than random ones.
_MAX_SOBOL_DIM = 16


def derive_seed(key: Array, stream: ArrayLike = 0) -> Array:
    """Hash a key and a stream index into two words, which serve as a key themselves."""
    first = second = _mix_bits(jnp.asarray(stream).astype(jnp.uint32) + np.uint32(0x9E3779B9))
    for word in key if key.dtype == np.uint32 else jax.random.key_data(key):
        first, second = _mix_bits(first ^ word), _mix_bits(second + first + word)
    return jnp.stack([first, second])


def uniform(
    key: Array, num_points: int, dim: int, *, num_replicates: int = NUM_REPLICATES, start: ArrayLike = 0
) -> Array:
    """Return points ``start, ..., start + num_points - 1`` of independently scrambled Sobol sequences.

    Returns:
        Shape ``(num_replicates, num_points, dim)``, strictly inside (0, 1). Balance is best when
        `num_points` is a power of two that divides `start`.
    """
    bits = _generate_scrambled_bits(key, num_points, dim, num_replicates, start)
    bit_count = min(32, jnp.finfo(jnp.result_type(float)).nmant)
    return ((bits >> (32 - bit_count)).astype(float) + 0.5) * 2.0**-bit_count


def normal(
    key: Array, num_points: int, dim: int, *, num_replicates: int = NUM_REPLICATES, start: ArrayLike = 0
) -> Array:
    """Like `uniform`, mapped to standard normal variates."""
    points = uniform(key, num_points, dim, num_replicates=num_replicates, start=start)
    return math.sqrt(2) * jax.lax.erf_inv(2 * points - 1)


def antithetic_normal(
    key: Array, num_points: int, dim: int, *, num_replicates: int = NUM_REPLICATES, start: ArrayLike = 0
) -> Array:
    """Like `normal`, with the second half of each replicate the negative of the first."""
    half = normal(key, num_points // 2, dim, num_replicates=num_replicates, start=jnp.asarray(start) // 2)
    return jnp.concatenate([half, -half], axis=1)


def _generate_scrambled_bits(
    key: Array, num_points: int, dim: int, num_replicates: int, start: ArrayLike
) -> Array:
    first, second = derive_seed(key)
    counter = jnp.arange(num_replicates * dim, dtype=jnp.uint32).reshape(num_replicates, 1, dim)
    offset = _mix_bits(_mix_bits(counter ^ first) + second)
    factor = _mix_bits(offset ^ first)

    index = (jnp.asarray(start).astype(jnp.uint32) + jnp.arange(num_points, dtype=jnp.uint32))[:, None]
    directions = _load_reversed_directions()[:, :dim]
    digits = (index >> np.arange(len(directions), dtype=np.uint32)) & 1
    bits = jax.lax.reduce(digits[:, :, None] * directions, np.uint32(0), jax.lax.bitwise_xor, (1,))
    if dim > _MAX_SOBOL_DIM:
        padded = jnp.pad(bits, ((0, 0), (0, dim - _MAX_SOBOL_DIM)))
        bits = jnp.where(np.arange(dim) < _MAX_SOBOL_DIM, padded, _shuffle_indices(index, num_points, factor))
    # Carries run from low bits to high ones, so on reversed digits each step is a nested scramble.
    bits = bits ^ (bits * np.uint32(0x3D20ADEA))
    bits = (bits + offset) * (factor | 1)
    bits ^= bits * np.uint32(0x05526C56)
    bits ^= bits * np.uint32(0x53A22864)
    return _reverse_bits(bits)


def _shuffle_indices(index: Array, num_points: int, seed: Array) -> Array:
    """Permute indices within aligned blocks. As reversed digits, these are shuffled van der Corput points."""
    block_size = num_points & -num_points
    mask, half = np.uint32(block_size - 1), max(1, block_size.bit_length() // 2)
    seed, low = _mix_bits(seed + (index & ~mask)), index
    for shift in (0, 7, 14):
        low = ((low + (seed >> shift)) * ((seed >> (shift + 9)) | 1)) & mask
        low ^= low >> half
    return (index & ~mask) | low


@functools.cache
def _load_reversed_directions() -> np.ndarray:
    return np.asarray(_reverse_bits(np.load(Path(__file__).parents[1] / "data" / "sobol.npy")))


def _reverse_bits(bits: Array) -> Array:
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        bits = ((bits >> width) & np.uint32(mask)) | ((bits & np.uint32(mask)) << width)
    return (bits >> 16) | (bits << 16)


def _mix_bits(word: Array) -> Array:
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return word ^ (word >> 16)
