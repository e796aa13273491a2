"""Variational fits of each family, against known optima."""

import dataclasses

import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax import variational as vi
from bayesjax.numerics.precision import full_precision
from benchmarks import hard_problems, problems

KEY = jax.random.key(0)


def test_mean_field_reaches_its_known_optimum_with_any_optimiser():
    import optax

    model = bj.Model.from_log_density(lambda x: -0.5 * (x @ x + 1.6 * x[0] * x[1]), np.zeros(2))
    fit = vi.fit(KEY, model, "mean_field", optimizer=optax.sgd(0.02))
    assert fit.elbo == pytest.approx(np.log(2 * np.pi), abs=4 * fit.elbo_stderr + 0.005)
    # Covering the mass matches the marginal scale, 1 / 0.6, instead of the conditional one.
    np.testing.assert_allclose(fit.proposal.scale, 1, rtol=0.05)
    assert (vi.fit(KEY, model, "mean_field", objective="mass_covering").proposal.scale > 1.4).all()
    low_rank = vi.fit(KEY, model, "low_rank", rank=1)
    assert low_rank.elbo == pytest.approx(np.log(2 * np.pi / 0.6), abs=4 * low_rank.elbo_stderr + 0.005)


def test_mixture_fits_both_modes_and_their_weights(assert_right):
    model, expected, _ = hard_problems.two_modes()
    fit = vi.fit(KEY, model, num_components=2)
    assert fit.elbo == pytest.approx(expected, abs=4 * fit.elbo_stderr + 0.005)
    assert_right(bj.importance_sampling(KEY, model, fit), expected)


def test_flow_fits_curved_ridge():
    model = bj.Model.from_log_density(lambda x: -(x[0] ** 2) / 2 - 2 * (x[1] - x[0] ** 2) ** 2, np.zeros(2))
    expected = np.log(np.pi)
    assert vi.laplace(KEY, model).elbo < expected - 1
    assert expected - 0.05 < vi.fit(KEY, model, "flow", num_steps=2000).elbo < expected + 0.01


def test_hierarchical_family_has_consistent_density():
    model, expected, _ = hard_problems.eight_schools(True)
    fit = vi.fit(KEY, model, "hierarchical", num_steps=300)
    assert expected - 0.1 < fit.elbo < expected + 4 * fit.elbo_stderr
    with full_precision(float64=True):
        compute_log_prob_error = jax.jit(
            lambda fit, noise: (lambda point, log_prob: fit.log_prob(point) - log_prob)(*fit.transform(noise))
        )
        assert abs(compute_log_prob_error(fit, np.linspace(-2, 2, fit.noise_dim))) < 1e-8


def test_hierarchical_family_detects_structure_at_trace_time():
    model, expected, _ = hard_problems.eight_schools(True)
    fit = jax.jit(lambda key: vi.fit(key, model, "hierarchical", num_steps=300))(KEY)
    assert fit.elbo_stderr < 0.025 and expected - 0.1 < fit.elbo < expected + 4 * fit.elbo_stderr


def test_minibatch_fit_gives_evidence_of_all_rows(assert_right):
    model, expected, _ = problems.linear_regression(4, 20_000)
    fit = vi.fit(KEY, model, minibatch=100)
    # The gap is KL(q, posterior), which is 0.5 for a mean that is one standard deviation off.
    assert expected - 0.1 < fit.elbo < expected + 4 * fit.elbo_stderr
    assert_right(bj.importance_sampling(KEY, model, fit), expected)


def test_laplace_and_nuts_accept_unnormalised_prior():
    model = bj.Model({"x": bj.real()}, lambda params, _: -(params["x"] ** 2) / 2, lambda params, _: -3.0)
    fit = vi.laplace(KEY, dataclasses.replace(model, normalize_prior=True))
    assert fit.elbo == pytest.approx(-3, abs=4 * fit.elbo_stderr + 1e-6) and fit.elbo_stderr < 0.005
    draws = bj.nuts(KEY, model)
    assert draws.ess > 100 and abs(draws["x"].mean()) < 4 / np.sqrt(draws.ess)
