import jax
import numpy as np
import pytest

from bayesjax.sun.blocks import Blocks
from bayesjax.sun.factors import CdfFactor


def test_rule_error_measures_the_bias_under_strong_correlation():
    # The probability of a quadrant is arccos(-rho) / (2 pi).
    rho = -0.9999
    factor = CdfFactor(np.zeros(2), np.zeros((2, 1)), Blocks((np.array([[[1, rho], [rho, 1]]]),)))
    with jax.enable_x64(True):
        value, error = jax.device_get(
            jax.jit(lambda x: (factor.log_value(x), factor.compute_rule_error(x)))(np.zeros(1))
        )
    bias = value - np.log(np.arccos(-rho) / (2 * np.pi))
    assert abs(bias) > 1e-4 and error == pytest.approx(bias, rel=0.1)
