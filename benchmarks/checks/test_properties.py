"""Laws that every estimate must obey, on inputs that Hypothesis chooses from a fixed seed.

Each test keeps to one shape, so it compiles once. Limits are five standard errors, as comparisons are many.
"""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import stats

import bayesjax as bj
from benchmarks import problems

seeds = st.integers(0, 2**31 - 1)
repeatable = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def warped_prior(params, data):
    """N(0, I) on theta = sinh(curvature u) / curvature, where u = mixing @ x - offset, as a density on x."""
    u = data["mixing"] @ params["x"] - data["offset"]
    log_jacobian = jnp.linalg.slogdet(data["mixing"])[1] + jnp.log(jnp.cosh(data["curvature"] * u)).sum()
    return norm.logpdf(theta_of(params, data)).sum() + log_jacobian


def theta_of(params, data):
    return jnp.sinh(data["curvature"] * (data["mixing"] @ params["x"] - data["offset"])) / data["curvature"]


def warped_likelihood(params, data):
    return norm.logpdf(data["y"], theta_of(params, data), data["noise"]).sum() + data["shift"]


def estimate(seed, **changes):
    data = {
        "mixing": np.eye(2),
        "offset": np.zeros(2),
        "curvature": 1e-3,
        "y": np.array([1.0, -0.5]),
        "noise": 1.0,
        "shift": 0.0,
    }
    model = bj.Model({"x": bj.real(2)}, warped_prior, warped_likelihood, data | changes)
    truth = stats.norm.logpdf(data["y"], 0, np.hypot(1, model.data["noise"])).sum() + model.data["shift"]
    return bj.evidence(jax.random.key(seed), model, max_evaluations=2e6), truth


@repeatable
@given(
    seeds,
    st.permutations([0, 1]),
    st.lists(st.floats(-6, 6), min_size=2, max_size=2),
    st.floats(-3, 3),
    st.floats(0.01, 1),
)
def test_reparametrising_permuting_and_rescaling_change_nothing(seed, order, log_scales, shear, curvature):
    mixing = (np.array([[1, shear], [0, 1]]) * 10.0 ** np.array(log_scales))[:, order]
    result, truth = estimate(seed, mixing=mixing, offset=np.array([shear, -1]), curvature=curvature)
    assert abs(result.log_z - truth) < 5 * result.stderr <= 0.05


@repeatable
@given(seeds, st.floats(-1e6, 1e6))
def test_a_constant_shifts_the_estimate_exactly(seed, shift):
    (plain, _), (shifted, _) = estimate(seed), estimate(seed, shift=shift)
    assert abs(shifted.log_z - plain.log_z - shift) < 1e-7


@repeatable
@given(seeds, st.floats(-40, 40), st.floats(-25, 25))
def test_extreme_scales_are_right_or_flagged(seed, log_scale, log_noise):
    with warnings.catch_warnings(action="ignore"):
        try:
            result, truth = estimate(seed, mixing=np.diag([10.0**log_scale, 1]), noise=10.0**log_noise)
        except ValueError as error:
            assert "improper" in str(error) or "no finite starting point" in str(error)
            return
    assert abs(result.log_z - truth) < 5 * result.stderr or (np.isnan(result.log_z) and not result.reliable)


@repeatable
@given(seeds, st.floats(0.01, 100), st.floats(1.5, 10))
def test_estimators_agree_on_random_conjugate_regressions(seed, precision, shape):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    X = rng.normal(size=(100, 2)) + rng.normal(size=(100, 1))
    y = X @ rng.normal(size=2) + rng.normal(size=100)
    model, truth, _ = problems.conjugate_regression(X, y, 0.0, precision, shape, 2.0)
    covariance = np.linalg.inv(precision * np.eye(2) + X.T @ X)
    centre = covariance @ X.T @ y
    tau = rng.gamma(shape + 50, 1 / (2 + (y @ y - centre @ X.T @ y) / 2), 2000)
    draws = {
        "tau": tau,
        "beta": centre + rng.multivariate_normal([0, 0], covariance, 2000) / np.sqrt(tau)[:, None],
    }
    for result in bj.evidence(key, model), bj.bridge_sampling(key, model, draws):
        assert abs(result.log_z - truth) < 5 * result.stderr <= 0.05


@repeatable
@given(seeds, st.floats(0.05, 3))
def test_the_boxes_of_a_partition_sum_to_one(seed, noise):
    rng = np.random.default_rng(seed)
    loadings, mean, cuts = rng.normal(size=(3, 2)), rng.normal(size=3), rng.normal(size=3)
    cov, total, variance = loadings @ loadings.T + noise * np.eye(3), 0.0, 0.0
    for number, above in enumerate(itertools.product([False, True], repeat=3)):
        bounds = np.where(above, cuts, -np.inf), np.where(above, np.inf, cuts)
        result = bj.gaussian.log_probability(
            jax.random.fold_in(jax.random.key(seed), number), mean, cov, *bounds
        )
        total, variance = total + np.exp(result.log_z), variance + (np.exp(result.log_z) * result.stderr) ** 2
    assert abs(total - 1) < 5 * np.sqrt(variance) < 0.015


def test_oversized_requests_raise_and_name_the_alternative():
    key, rng = jax.random.key(0), np.random.default_rng(0)
    with pytest.raises(ValueError, match="tempered_gibbs"):
        bj.selection.linear(key, rng.normal(size=(80, 60)), rng.normal(size=80), method="enumeration")
    with pytest.raises(ValueError, match=r"bj\.sun"):
        bj.gaussian.log_probability(key, 0.0, np.broadcast_to(1.0, (200_000, 200_000)), 0.0)
    with pytest.raises(ValueError, match=r"bj\.sun"):
        bj.evidence(key, bj.Model.from_log_density(jnp.sum, np.zeros(200_000)))
