import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.gaussian.chain import Chains
from bayesjax.sun.hamiltonian import take_hmc_step
from bayesjax.sun.importance import CoefficientSampler
from tests.sun.references import Quadrature

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(200), RNG.normal(size=200)])
Y = X @ [0.3, 1.0] + RNG.normal(size=200) > 0
PRIOR = bj.sun.normal(0.5, 2.0)
SMALL, DRAW_COUNT = slice(8), 1000


def build_log_joint(X, y, mean=0.5, sd=2.0):
    signed = (2 * y - 1)[:, None] * X
    return lambda b: special.log_ndtr(signed @ b).sum(0) + stats.norm.logpdf(b, mean, sd).sum(0)


@pytest.mark.parametrize(("rows", "method"), [(SMALL, "twisted"), (slice(None), "importance_sampling")])
def test_both_parameterizations_match_quadrature(rows, method):
    posterior, truth = (
        bj.sun.probit(X[rows], Y[rows], prior=PRIOR),
        Quadrature(build_log_joint(X[rows], Y[rows]), size=61),
    )
    result, draws = posterior.evidence(KEY), posterior.sample(KEY, DRAW_COUNT)
    assert (result.method, draws.exact) == (method, method == "twisted")
    truth.check_evidence(result)
    truth.check_draws(draws)
    truth.check_moments(posterior.moments(KEY, num_draws=4096))
    np.testing.assert_allclose(
        posterior.covariance(KEY, num_draws=4096), truth.cov, atol=0.03 * truth.sd.max() ** 2
    )
    expected = special.ndtr(X[:5] @ truth.points) @ truth.weights
    np.testing.assert_allclose(posterior.predict(KEY, X[:5]), expected, atol=2e-3)


with_degenerate_data = pytest.mark.parametrize(
    ("design", "labels"),
    [(X, X[:, 1] > 0), (X, np.ones(200)), (X[:, [1, 1]], Y), (X * [1, 0], Y)],
    ids=["separated", "one class", "duplicated column", "zero column"],
)


@with_degenerate_data
def test_degenerate_data_match_quadrature(design, labels, rows=SMALL):
    posterior = bj.sun.probit(design[rows], labels[rows], prior=bj.sun.normal(0, 5))
    truth = Quadrature(build_log_joint(design[rows], labels[rows], 0, 5), 30)
    truth.check_evidence(posterior.evidence(KEY), 1e-4)
    truth.check_draws(posterior.sample(KEY, DRAW_COUNT))


def test_hmc_steps_converge_to_the_posterior():
    posterior, chain_count = bj.sun.probit(X, Y, prior=PRIOR), 256
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        sampler = CoefficientSampler.of(posterior.factor.whitened(posterior.base))
        # A displaced Gaussian leaves a gradient for the leapfrog steps.
        sampler = dataclasses.replace(sampler, mean=np.asarray(sampler.mean) + 0.05)
        noise = np.zeros((chain_count, 3))
        chains = Chains(noise, noise[:, 1:], noise[:, 0], np.float64(0.7), np.float64(1))
        take_step = jax.jit(take_hmc_step)
        for seed in range(6):
            chains = take_step(jax.random.key(seed), sampler, chains, np.float64(0))
    draws = bj.Draws(0.5 + 2 * np.asarray(chains.values), chain_count)
    Quadrature(build_log_joint(X, Y), size=61).check_draws(draws)


def test_one_class_under_a_vague_prior_refits_the_proposal():
    # With the errors negligible, the evidence is the angle of the cone in which every x'b is positive.
    angle = np.pi - np.ptp(np.arctan(X[:, 1]))
    result = bj.sun.probit(X, np.ones(200), prior=bj.sun.normal(0, 1e4)).evidence(KEY)
    assert result.method == "importance_sampling" and result.stderr <= 0.003
    assert abs(result.log_z - np.log(angle / (2 * np.pi))) <= 4 * result.stderr + 1e-3


def test_zero_design_gives_half_probability_per_row():
    result = bj.sun.probit(0 * X, Y, prior=PRIOR).evidence(KEY)
    assert abs(result.log_z + 200 * np.log(2)) <= 4 * result.stderr <= 4 * 0.003


def test_no_square_matrix_of_the_long_side(n=20, p=40_000):
    def call_all_methods(X, y):
        posterior = bj.sun.probit(X, y, prior=PRIOR)
        fits = posterior.expectation_propagation(), posterior.mean_field(), posterior.partially_factorized()
        summaries = [(fit.variance, fit.predict(KEY, X[:2])) for fit in fits]
        return posterior.evidence(KEY), posterior.sample(KEY, 10), posterior.predict(KEY, X[:2]), summaries

    text = str(jax.make_jaxpr(call_all_methods)(np.zeros((n, p)), np.zeros(n)))
    assert f"{n},{p}]" in text
    assert "40000,40000" not in text


def test_two_batches_equal_one():
    combined = bj.sun.probit(X[SMALL], Y[SMALL], prior=PRIOR)
    first = bj.sun.probit(X[:2], Y[:2], prior=PRIOR)
    second = bj.sun.probit(X[2:8], Y[2:8], prior=first)
    for name in "xi", "Omega", "Delta", "gamma", "Gamma":
        np.testing.assert_allclose(getattr(second, name), getattr(combined, name), atol=1e-12)
    parts = (
        combined.evidence(KEY),
        first.evidence(jax.random.key(1)),
        first.log_predictive(KEY, X[2:8], Y[2:8]),
    )
    assert all(part.stderr <= 0.003 for part in parts)
    assert abs(parts[0].log_z - parts[1].log_z - parts[2].log_z) <= 4 * sum(part.stderr for part in parts)


def test_gradient_in_the_prior_scale_in_float32(rows=slice(None)):
    def log_z(sd, X, y):
        return bj.sun.probit(X, y, prior=bj.sun.normal(0.5, sd)).evidence(KEY).log_z

    value, gradient = jax.jit(jax.value_and_grad(log_z))(2.0, X[rows], Y[rows])
    truth = Quadrature(build_log_joint(X[rows], Y[rows]), size=61)
    assert value == pytest.approx(truth.log_z, abs=0.01)
    assert gradient == pytest.approx((((truth.points - 0.5) ** 2).sum(0) / 8 - 1) @ truth.weights, abs=0.005)


def test_model_and_comparison():
    posterior = bj.sun.probit(X, Y, prior=PRIOR)
    point, model = np.array([0.2, 0.9]), posterior.to_model()
    assert model.log_density(jnp.asarray(point)) == pytest.approx(
        build_log_joint(X, Y)(point[:, None])[0], rel=1e-5
    )
    table = bj.compare({"a": posterior.evidence(KEY), "b": posterior.evidence(jax.random.key(1))})
    assert table.probability["a"] == pytest.approx(0.5, abs=0.003)


def test_lists_integers_and_frames_give_identical_results():
    integers = np.round(3 * X[SMALL]).astype(np.int8)
    expected = bj.sun.probit(integers.astype(float), Y[SMALL].astype(float), prior=PRIOR).evidence(KEY).log_z
    for design, labels in (
        (integers.tolist(), Y[SMALL].tolist()),
        (pd.DataFrame(integers), pd.DataFrame(Y[SMALL].astype(np.uint8))),
    ):
        assert bj.sun.probit(design, labels, prior=PRIOR).evidence(KEY).log_z == expected


def test_posterior_equals_prior_without_rows():
    posterior = bj.sun.probit(X[:0], Y[:0], prior=PRIOR)
    assert posterior.evidence(KEY).log_z == 0
    np.testing.assert_allclose(posterior.variance(KEY), 4)


@pytest.mark.parametrize(
    ("design", "labels", "prior", "message"),
    [
        (X, 2 * Y - 1, PRIOR, "labels that are 0 or 1; found -1"),
        (X, Y / 2, PRIOR, "found 0.5"),
        (X, Y[1:], PRIOR, "X has 200 rows, but y has 199"),
        (X * [1, np.nan], Y, PRIOR, "X has NaN"),
        (X + np.inf, Y, PRIOR, "X must be finite"),
        (X, np.where(Y, 1, np.nan), PRIOR, "y has NaN"),
        (X[:, 1], Y, PRIOR, r"X must have shape \(rows, columns\)"),
        (X, Y, bj.sun.normal(0, [1, 1, 1]), "prior has 3 coefficients"),
        (X, Y, 5.0, "prior must be a SUN"),
    ],
)
def test_invalid_input_raises(design, labels, prior, message):
    with pytest.raises(ValueError, match=message):
        bj.sun.probit(design, labels, prior=prior)


def test_predict_raises_for_wrong_column_count():
    with pytest.raises(ValueError, match="X_new"):
        bj.sun.probit(X, Y, prior=PRIOR).predict(KEY, X[:, :1])
