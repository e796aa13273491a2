"""The transfer of arrays through `jax.pure_callback`, whose thread rounds them to the global precision."""

import numpy as np

from bayesjax.numerics.types import NumericArray


def pack_array(array: NumericArray) -> NumericArray:
    """Return `array` as a vector, with each value of 64 bits or more viewed as 32-bit words."""
    return array.ravel().view(np.uint32 if array.dtype.itemsize >= 8 else array.dtype)


def unpack_array(buffer: NumericArray, shape: tuple[int, ...], dtype: np.dtype) -> NumericArray:
    """Invert `pack_array` along the last axis of `buffer`, keeping any leading batch axes."""
    return buffer.view(dtype).reshape(buffer.shape[:-1] + shape)
