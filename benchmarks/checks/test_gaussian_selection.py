"""Further cases for tests/gaussian/test_selection.py that are too slow for the test suite."""

import jax
import numpy as np

from tests.gaussian.test_selection import SLOPES, assert_gradients_are_correct_or_nan, estimate


def test_grad_without_jit_selects_the_sampler_of_the_plain_call():
    gradients, results = zip(*map(jax.grad(estimate, has_aux=True), SLOPES), strict=True)
    assert [result.method for result in results] == [estimate(slope)[1].method for slope in SLOPES]
    assert_gradients_are_correct_or_nan(np.array(gradients))
