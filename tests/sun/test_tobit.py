import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bayesjax as bj
from tests.sun.references import Quadrature

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(16), RNG.normal(size=16)])
LATENT = X @ [0.2, 1.0] + 0.8 * RNG.normal(size=16)
LOW, HIGH = np.sort(LATENT)[[3, -4]]
PRIOR = bj.sun.normal(0.0, 2.0)
# The keyword argument for a prior, and the log density of sigma.
INVERSE_GAMMA = (
    {"variance": dist.InverseGamma(2.0, 1.0)},
    lambda s: stats.invgamma(2).logpdf(s**2) + np.log(2 * s),
)


def build_log_joint(y, sigma, lower, upper):
    def compute_log_joint(b):
        r = (y[:, None] - X @ b) / sigma
        terms = np.where((y == lower)[:, None], special.log_ndtr(r), stats.norm.logpdf(r) - np.log(sigma))
        return np.where((y == upper)[:, None], special.log_ndtr(-r), terms).sum(0) + stats.norm.logpdf(
            b, 0, 2
        ).sum(0)

    return compute_log_joint


# Eight rows are censored in each case, so all share their compiled programs.
@pytest.mark.parametrize(
    ("lower", "upper"),
    [(np.sort(LATENT)[7], None), (None, np.sort(LATENT)[8]), (LOW, HIGH)],
    ids=["below", "above", "both"],
)
def test_censored_posterior_matches_quadrature(lower, upper):
    y = np.clip(LATENT, lower, upper)
    posterior = bj.sun.tobit(X, y, sigma=0.8, prior=PRIOR, lower=lower, upper=upper)
    truth = Quadrature(build_log_joint(y, 0.8, lower, upper), size=61)
    truth.check_evidence(posterior.evidence(KEY))
    truth.check_moments(posterior.moments(KEY, num_draws=4096))
    noise = 0.8 * special.ndtri((np.arange(400) + 0.5) / 400)
    expected = [
        np.clip((x @ truth.points)[:, None] + noise, lower, upper).mean(1) @ truth.weights for x in X[:3]
    ]
    np.testing.assert_allclose(posterior.predict(KEY, X[:3]), expected, atol=3e-3)


def test_single_precision_responses_are_still_censored():
    y = np.maximum(LATENT, 0.1)
    assert bj.sun.tobit(X, y.astype(np.float32), prior=PRIOR, lower=0.1).latent_dim == (y == 0.1).sum()


def integrate_unknown_sigma(options, log_prior):
    """Return the posterior, and by quadrature: log Z, the nodes, their weights and the posterior means."""
    y = np.clip(LATENT, LOW, HIGH)
    posterior = bj.sun.tobit(X, y, prior=PRIOR, lower=LOW, upper=HIGH, **options)
    low, high = np.log([0.5, 1.0] if "sigma" in options else [0.15, 12])
    nodes, weights = np.polynomial.legendre.leggauss(40)
    sigmas = np.exp(low + (high - low) * (nodes + 1) / 2)
    parts = [Quadrature(build_log_joint(y, sigma, LOW, HIGH), size=41) for sigma in sigmas]
    terms = [part.log_z for part in parts] + log_prior(sigmas) + np.log(sigmas * weights * (high - low) / 2)
    node_weights = special.softmax(terms)

    mean = {"sigma": node_weights @ sigmas, "beta": node_weights @ [part.mean for part in parts]}
    return posterior, special.logsumexp(terms), sigmas, node_weights, mean


def test_unknown_sigma_evidence_and_model(options=INVERSE_GAMMA[0], log_prior=INVERSE_GAMMA[1]):
    posterior, log_z, *_, mean = integrate_unknown_sigma(options, log_prior)
    result, y = posterior.evidence(KEY), np.clip(LATENT, LOW, HIGH)
    assert result.stderr <= 0.003
    assert abs(result.log_z - log_z) <= 4 * result.stderr + 1e-5

    model, name = posterior.to_model(), next(iter(options))
    params = {"beta": mean["beta"], name: 0.8 if name == "sigma" else 0.64}
    actual = model.log_prior(params, model.data) + model.log_likelihood(params, model.data)
    expected = build_log_joint(y, 0.8, LOW, HIGH)(mean["beta"][:, None])[0] + options[name].log_prob(
        params[name]
    )
    assert actual == pytest.approx(float(expected), rel=1e-5)


def test_skew_normal_errors(row_count=8):
    design, y = X[:row_count], LATENT[:row_count]
    posterior = bj.sun.skew_normal_regression(design, y, sigma=1.2, alpha=-3, prior=PRIOR)
    errors = stats.skewnorm(-3, 0, 1.2)
    truth = Quadrature(
        lambda b: errors.logpdf(y[:, None] - design @ b).sum(0) + stats.norm.logpdf(b, 0, 2).sum(0), size=81
    )
    truth.check_evidence(posterior.evidence(KEY))
    np.testing.assert_allclose(posterior.predict(KEY, X[:3]), X[:3] @ truth.mean + errors.mean(), atol=3e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "beyond the censoring point"),
        ({"lower": None, "upper": 0}, "beyond the censoring point"),
        ({"lower": 1, "upper": 0}, "lower must be below upper"),
        ({"lower": [-9, -9]}, "lower must be a scalar or have one value for each"),
        ({"sigma": -1}, "sigma must be positive"),
        ({"sigma": dist.Normal()}, "positive scalars"),
        ({"sigma": 1, "variance": 1}, "not both"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        bj.sun.tobit(X, LATENT, prior=PRIOR, **options)
