import jax.numpy as jnp
import numpy as np

from bayesjax.numerics.chunking import chunked_map, footprint


def test_peak_element_count_ignores_arrays_that_do_not_depend_on_the_point():
    assert footprint(lambda beta, X: jnp.sum((2 * X) @ beta), np.zeros(7), np.ones((1000, 7))) == 1000


def test_chunked_map_equals_vmap_when_the_last_chunk_is_padded():
    np.testing.assert_array_equal(chunked_map(lambda x: 2 * x, jnp.arange(101), 10**6), 2 * np.arange(101))
