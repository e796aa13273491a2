import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats
from scipy.special import logsumexp

import bayesjax as bj
from bayesjax.estimators.chib_labels import average_over_labellings
from bayesjax.models.gibbs.conditionals import Normal

KEY = jax.random.key(0)
ONES = np.ones((4, 1))


def assert_matches(result, truth):
    assert result.status == bj.Status.OK and result.stderr <= 0.01
    assert abs(result.log_z - truth) < 4 * result.stderr


def test_chib_stderr_is_calibrated_on_closed_form(seed_count=40):
    # Under a standard normal prior Phi(beta) is uniform, so Z is a beta function.
    sampler = bj.gibbs.probit(ONES, [0, 1, 1, 1], prior=bj.sun.normal(0.0, 1.0))
    results = [bj.chib(jax.random.key(seed), sampler) for seed in range(seed_count)]
    scores = np.array([(result.log_z + np.log(20)) / result.stderr for result in results])
    assert abs(scores.mean()) < 4 / np.sqrt(seed_count) and abs(scores.std() - 1) < 4 / np.sqrt(
        2 * seed_count
    )
    assert bj.chib(jax.random.key(0), sampler).log_z == results[0].log_z


def test_chib_returns_prior_draws_for_flat_likelihood():
    result = bj.chib(KEY, bj.gibbs.probit(0 * ONES, [0, 1, 1, 1], prior=(2.0, 3.0)))
    assert result.reliable and result.log_z == pytest.approx(-4 * np.log(2))
    assert stats.kstest(result.draws["beta"].ravel(), stats.norm(2, 3).cdf).pvalue > 1e-4


def test_chib_returns_not_converged_for_slowly_mixing_chains():
    # With no failures and a vague prior, a sweep moves beta by a millionth of its posterior range.
    with pytest.warns(bj.EvidenceWarning, match="NOT_CONVERGED"):
        result = bj.chib(KEY, bj.gibbs.probit(ONES, [1, 1, 1, 1], prior=(0.0, 1e6)), max_sweeps=1e5)
    assert np.isnan(result.log_z)


def test_chib_under_jit_vmap_and_grad_matches_quadrature():
    def compute_log_z(sd):
        return bj.chib(KEY, bj.gibbs.probit(ONES, [0, 1, 1, 1], prior=(0.0, sd))).log_z

    sds = np.array([1.0, 2.0])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_log_z)))(sds)
    beta = np.linspace(-8, 8, 1601)[:, None]
    joint = stats.norm.cdf(beta) ** 3 * stats.norm.sf(beta) * stats.norm.pdf(beta, 0, sds) * 0.01
    np.testing.assert_allclose(values, np.log(joint.sum(0)), atol=0.04)
    np.testing.assert_allclose(
        gradients, np.sum(joint * (beta**2 / sds**3 - 1 / sds), 0) / joint.sum(0), atol=0.08
    )


def test_chib_handles_exact_and_metropolis_blocks_with_latent_variable():
    # y ~ N(z, 1) and z ~ N(a + b, 1) for standard normal a and b; the evidence does not depend on the rate.
    def compute_log_prior(params, y):
        return norm.logpdf(params["a"]) + norm.logpdf(params["b"]) - params["rate"]

    def sample_latent(key, params, y):
        return {"z": Normal((y + params["a"] + params["b"]) / 2, 0.5**0.5).sample(key)}

    params = {"a": bj.real(), "b": bj.real(), "rate": bj.positive()}
    model = bj.Model(
        params,
        compute_log_prior,
        lambda params, y: norm.logpdf(y, params["a"] + params["b"], jnp.sqrt(2)),
        3.0,
    )
    exact = bj.gibbs.block("b", lambda state, y: Normal((state["z"] - state["a"]) / 2, 0.5**0.5))
    sampler = bj.gibbs.sampler(
        model, [bj.gibbs.metropolis("a"), exact, bj.gibbs.metropolis("rate")], latent=sample_latent
    )
    assert_matches(bj.chib_jeliazkov(KEY, sampler), stats.norm.logpdf(3, 0, 2))


def test_chib_rejects_model_and_names_chib_jeliazkov():
    with pytest.raises(ValueError, match="chib_jeliazkov"):
        bj.chib(KEY, bj.gibbs.probit(ONES, [0, 1, 1, 1], prior=(0, 1)).model)


def compute_component_terms(params, y):
    return norm.logpdf(y, params["means"][:, None]) - np.log(2)


def sample_allocations(key, params, y):
    is_first = jax.random.bernoulli(key, jax.nn.softmax(compute_component_terms(params, y), 0)[0])
    return {"members": jnp.stack([is_first, ~is_first]) * 1.0}


def get_mean_conditional(state, y):
    precision = 0.01 + state["members"].sum(1)
    return Normal(state["members"] @ y / precision, precision**-0.5)


def build_unlabelled_mixture():
    """Return the sampler and log Z for two distant observations from two equally likely components."""
    y = np.array([-6.0, 6.0])
    model = bj.Model(
        {"means": bj.real(2)},
        lambda params, y: norm.logpdf(params["means"], 0, 10).sum(),
        lambda params, y: jax.nn.logsumexp(compute_component_terms(params, y), 0).sum(),
        y,
    )
    blocks = [bj.gibbs.block("means", get_mean_conditional)]
    sampler = bj.gibbs.sampler(model, blocks, latent=sample_allocations, start=lambda key, y: {"means": y})
    return sampler, stats.norm.logpdf(y, 0, 101**0.5).sum() - np.log(2)


def test_chib_detects_undeclared_labels():
    sampler, expected = build_unlabelled_mixture()
    assert bj.chib(KEY, sampler).log_z == pytest.approx(expected, abs=1e-3)


def test_chib_stays_within_max_sweeps_and_returns_imprecise():
    sampler = bj.gibbs.probit(ONES, [0, 1, 1, 1], prior=(0.0, 1.0))
    with pytest.warns(bj.EvidenceWarning, match="IMPRECISE"):
        result = bj.chib(KEY, sampler, tol=1e-5, max_sweeps=50_000)
    assert 45_000 < result.diagnostics["sweeps"] <= 50_000
    assert abs(result.log_z + np.log(20)) < 4 * result.stderr < 0.04


def test_average_over_labellings_matches_sum_over_permutations():
    means, point = np.array([0.0, 1.0, 3.0, -2.0]), np.array([2.0, 0.5, -1.0, 0.0])
    block = bj.gibbs.block("x", lambda state, means: Normal(means, 1.0))
    log_terms = stats.norm.logpdf(list(itertools.permutations(point)), means).sum(1)
    actual = jax.jit(average_over_labellings)(block, {"x": point}, {}, means)
    assert actual == pytest.approx(logsumexp(log_terms) - np.log(24), abs=1e-5)
