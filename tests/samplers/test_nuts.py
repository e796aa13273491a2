import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import bayesjax as bj
from bayesjax.samplers import diagnostics

KEY = jax.random.key(0)


def compute_log_prior(params, means):
    return jax.scipy.stats.norm.logpdf(params["x"], 0, 10).sum()


def compute_log_likelihood(params, means):
    return jax.nn.logsumexp(-0.5 * jnp.sum((params["x"] - means) ** 2, 1))


MODEL = bj.Model({"x": bj.real(2)}, compute_log_prior, compute_log_likelihood, np.full((6, 2), 3.0))


def test_nuts_matches_gaussian_posterior_mean():
    draws = bj.nuts(KEY, MODEL)
    assert draws.reliable and draws.divergences == 0 and draws.rhat < 1.01
    np.testing.assert_allclose(draws["x"].mean((0, 1)), 300 / 101, atol=4 / np.sqrt(draws.ess))


def test_nuts_returns_not_converged_for_chains_in_different_modes():
    # Chains jump between at most four modes.
    model = MODEL.with_data(12 * np.column_stack([np.cos(np.arange(6)), np.sin(np.arange(6))]))
    with pytest.warns(bj.EvidenceWarning, match="NOT_CONVERGED"):
        # All four chains can start in one mode, so take the largest R-hat of several runs.
        assert max(bj.nuts(jax.random.key(seed), model).rhat for seed in range(3)) > 2


def test_mean_stderr_matches_autoregressive_closed_form():
    chains = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(4, 5000, 40)), axis=1)
    errors = np.asarray(jax.jit(diagnostics.compute_mean_stderr)(chains), float)
    assert errors.mean() == pytest.approx(10 / np.sqrt(20_000), abs=4 * errors.std() / np.sqrt(40) + 1e-3)
