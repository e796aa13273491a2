import math

import jax
import numpy as np
import pytest
from scipy import special

import bayesjax as bj
from bayesjax.numerics.precision import full_precision

COUNTS = np.array([3, 7, 4, 6])
LOG_Z = special.gammaln(21) - 21 * np.log(5) - special.gammaln(COUNTS + 1).sum() - 1e7


def log_likelihood(params, counts):
    assert type(counts) is np.ndarray and counts.dtype == np.int64
    return sum(k * math.log(params["rate"]) - params["rate"] - math.lgamma(k + 1) for k in counts) - 1e7


MODEL = bj.from_numpy({"rate": bj.positive()}, lambda params, counts: -params["rate"], log_likelihood, COUNTS)


def test_callback_keeps_float64_precision(integrate_density):
    assert integrate_density(MODEL) == pytest.approx(LOG_Z, abs=1e-6)


def test_central_differences_match_analytic_gradient():
    points = np.array([[-1.0], [0.5], [2.0]])
    with full_precision(float64=True):
        gradients = jax.jit(jax.vmap(jax.grad(MODEL.log_density)))(points)
    # Rounding at a log density of 1e7 is 2e-9, and the smallest step is 3e-6.
    np.testing.assert_allclose(gradients, 21 - 5 * np.exp(points), atol=1e-3)


def test_arithmetic_error_gives_nan_in_float32():
    model = bj.from_numpy({"x": bj.real()}, lambda p, _: np.zeros(1), lambda p, _: math.log(p["x"]))
    np.testing.assert_allclose(
        jax.jit(jax.vmap(model.log_density))(np.array([[np.e], [-1]])), [1, np.nan], 1e-6
    )


def test_invalid_function_or_derivative_raises():
    with pytest.raises(KeyError, match="speed"):
        bj.from_numpy({"rate": bj.positive()}, lambda p, _: -p["speed"], log_likelihood, COUNTS)
    with pytest.raises(ValueError, match="log_likelihood must return one number"):
        bj.from_numpy({"rate": bj.positive()}, lambda p, _: 0.0, lambda p, y: y * p["rate"], COUNTS)
    with pytest.raises(ValueError, match="no derivative in its data"):
        jax.grad(lambda y: MODEL.with_data(y).log_density(np.zeros(1)))(COUNTS * 1.0)


def test_column_that_broadcasts_against_a_vector_raises():
    def build_model(log_likelihood):
        data = {"column": np.array([[0.3], [1.0], [2.0]]), "y": np.array([1.0, 0.5, 3.0])}
        return bj.from_numpy({"b": bj.real(1)}, lambda params, data: 0.0, log_likelihood, data)

    assert build_model(lambda p, data: -np.sum((data["y"] - data["column"] @ p["b"]) ** 2)).dim == 1
    with pytest.raises(ValueError, match=r"data\['column'\] has shape \(3, 1\)"):
        build_model(lambda p, data: -np.sum((data["y"] - data["column"] * p["b"]) ** 2))
