"""The conjugate method against quadrature and closed forms, eagerly and in a trace."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.numerics.precision import full_precision
from bayesjax.sun.conjugate_latent import build_posterior
from bayesjax.sun.conjugate_quadrature import integrate_peaks

KEY = jax.random.key(0)
RNG = np.random.default_rng(3)
FRAME = pd.DataFrame({"x": RNG.normal(20, 10, 60), "g": list("abc") * 20})
FRAME["y"] = FRAME.x / 10 + 2 * (FRAME.g == "b") + RNG.normal(size=60)
SIGMAS = np.exp(np.arange(-1.5, 1.5, 0.02))
INTERCEPTS = np.arange(-4, 4, 0.01)


def compute_gaussian_posterior(frame, prior_scale=1.0):
    """Return log Z of ``y ~ x + g``, and the posterior mean and variance of two fitted values and sigma."""
    y, X = frame.y.to_numpy(), np.column_stack([frame.x, pd.get_dummies(frame.g)]).astype(float)
    X = (X - X.mean(0)) * [1 / X[:, 0].std(), *[np.sqrt(2)] * 3]
    variances, axes = np.linalg.eigh(prior_scale**2 * y.var() * (2.5**2 + X @ X.T))
    totals, residual = variances + SIGMAS[:, None] ** 2, (y - y.mean()) @ axes
    log_terms = stats.norm.logpdf(residual, 0, np.sqrt(totals)).sum(1)
    log_terms += stats.expon.logpdf(SIGMAS, scale=y.std()) + np.log(0.02 * SIGMAS)
    means = np.column_stack([y.mean() + variances / totals * residual @ axes[:2].T, SIGMAS])
    squares = means**2 + np.pad((variances - variances**2 / totals) @ axes[:2].T ** 2, ((0, 0), (0, 1)))
    weights = special.softmax(log_terms)
    return special.logsumexp(log_terms), weights @ means, weights @ squares - (weights @ means) ** 2


def assert_moments_match(draws, mean, variance, ess):
    assert np.all(abs(draws.mean(0) - mean) < 4 * np.sqrt(variance / ess))
    assert np.all(abs(draws.var(0) / variance - 1) < 4 * np.sqrt(2 / ess))


@pytest.mark.parametrize("row_count", [60, 45])
def test_gaussian_evidence_and_draws_are_exact_after_with_data(row_count):
    frame = FRAME[:row_count]
    data = bj.regression("y ~ x + g", frame).data
    result = bj.evidence(KEY, bj.regression("y ~ x + g", FRAME).with_data(data), num_posterior_draws=5000)
    log_z, mean, variance = compute_gaussian_posterior(frame)
    assert result.method == "conjugate" and result.diagnostics["evaluations"] == 0
    assert result.log_z == pytest.approx(log_z, abs=1e-8) and result.stderr < 1e-8
    assert result.draws.exact and result.draws.ess == 5000
    draws = result.draws.to_frame()
    assert list(draws) == ["beta[Intercept]", "beta[x]", "beta[g[T.b]]", "beta[g[T.c]]", "sigma"]
    summaries = np.column_stack([draws.iloc[:, :4] @ data["X"][:2].T, draws.sigma])
    assert_moments_match(summaries, mean, variance, 5000)


def test_gaussian_is_conjugate_under_jit_vmap_and_grad():
    model = bj.regression("y ~ x + g", FRAME)

    def compute_log_z(scale, y):
        data = model.data | {"y": y, "prior_sd": scale * model.data["prior_sd"]}
        result = bj.evidence(KEY, model.with_data(data))
        return result.log_z, (result.method_index, result.status, result.draws["sigma"][0])

    responses = np.array([FRAME.y, FRAME.y, 2 * FRAME.x])
    compute_all = jax.jit(jax.vmap(jax.value_and_grad(compute_log_z, has_aux=True)))
    (log_z, (method_index, status, sigma)), gradient = jax.device_get(
        compute_all(np.array([1.0, 0.2, 1.0]), responses)
    )
    assert status.tolist() == [bj.Status.OK, bj.Status.OK, bj.Status.ROUNDING] and np.isnan(log_z[2])
    for index, scale in enumerate([1.0, 0.2]):
        expected, mean, variance = compute_gaussian_posterior(FRAME, scale)
        below, above = (compute_gaussian_posterior(FRAME, scale + step)[0] for step in (-1e-4, 1e-4))
        assert method_index[index] == 0 and log_z[index] == pytest.approx(expected, abs=2e-4)
        assert gradient[index] == pytest.approx((above - below) / 2e-4, rel=1e-3)
        assert_moments_match(sigma[index], mean[2], variance[2], 2048)


def test_conjugacy_is_declared_only_where_it_holds():
    frame = FRAME.assign(cut=FRAME.y.clip(1), high=FRAME.y > 2)
    tobit = bj.regression("cut ~ x", frame, "tobit", lower=1, prior={"sigma": 1.0})
    assert jax.tree.map(lambda leaf: leaf, tobit).structure.conjugacy.family == "tobit"
    unknown_sigma = bj.regression("cut ~ x", frame, "tobit", lower=1)
    for model in tobit.tempered(0.5), unknown_sigma, bj.regression("high ~ x", frame, "logit"):
        assert model.structure.conjugacy is None and model.structure.is_complete
    assert unknown_sigma.structure.posterior_scales.tolist() == [unknown_sigma.slices["sigma"].start]
    assert not bj.regression("y ~ 0 + g", frame).structure.is_complete


def test_invalid_data_returns_not_applicable():
    model = bj.regression("y ~ x + g", FRAME)
    plan = bj.build_plan(KEY, model)
    assert plan.names == ("conjugate",)
    probit = bj.regression("I(y > 2) ~ x + g", FRAME, "probit")
    for original, changes in (probit, {"y": np.full(60, 2.0)}), (model, {"offset": np.ones(60)}):
        with pytest.warns(bj.EvidenceWarning, match="NOT_APPLICABLE"):
            result = bj.evidence(KEY, original.with_data(original.data | changes), plan=bj.Plan(plan))
        assert np.isnan(result.log_z)


@pytest.mark.parametrize("family", ["probit", "tobit"])
def test_latent_families_match_quadrature(family, assert_right):
    # Both have 160 latent variables, so they share compiled code.
    latent = np.sort(np.random.default_rng(0).normal(0.3, 1.0, 160 if family == "probit" else 200))
    prior, options = {"Intercept": (0.5, 2.0)}, {}
    if family == "probit":
        y = latent > 0
        log_terms = stats.norm.logcdf((2 * y - 1) * INTERCEPTS[:, None])
    else:
        options, prior["sigma"] = {"lower": latent[99], "upper": latent[-60]}, 1.5
        y, residual = latent.clip(*options.values()), stats.norm(INTERCEPTS[:, None], 1.5)
        is_censored = [y == limit for limit in options.values()]
        log_terms = np.select(is_censored, [residual.logcdf(y), residual.logsf(y)], residual.logpdf(y))
    log_terms = log_terms.sum(1) + stats.norm.logpdf(INTERCEPTS, 0.5, 2) + np.log(0.01)
    result = bj.evidence(KEY, bj.regression("y ~ 1", {"y": y}, family, prior=prior, **options))
    assert result.method == "conjugate" and not result.draws.exact
    assert_right(result, special.logsumexp(log_terms))
    mean = (weights := special.softmax(log_terms)) @ INTERCEPTS
    assert_moments_match(result.draws["beta"][0], mean, weights @ (INTERCEPTS - mean) ** 2, result.draws.ess)


def test_multinomial_posterior_has_the_density_of_the_model():
    model = bj.regression("g ~ x", FRAME, "multinomial_probit", prior={"x": (0.01, 0.05)})
    regression, noise = model.structure.conjugacy.describe(model.data), np.array([0.2, -0.3, 0.1, 0.4])

    @jax.jit
    def compute_log_densities(posterior, beta):
        actual = posterior.prior.base.log_prob(noise), posterior.factor.log_value(noise)
        return actual, [function(beta, model.data) for function in (model.log_prior, model.log_likelihood)]

    beta = {"beta": regression.compute_beta(noise.reshape(2, 2) * regression.prior_sd)}
    with full_precision(float64=True):
        actual, expected = compute_log_densities(build_posterior("multinomial_probit", regression), beta)
    np.testing.assert_allclose(
        np.array(actual) - [np.log(regression.prior_sd).sum(), 0], expected, equal_nan=False
    )
    prediction = model.predict(KEY, FRAME[:1], bj.Draws({"beta": beta["beta"][None, None]}))
    probabilities = prediction.to_frame().iloc[0]
    assert list(probabilities.index) == list("abc") and probabilities.sum() == pytest.approx(1)
    assert np.exp(prediction.log_density(["b"])) == pytest.approx(probabilities.b, rel=1e-3)


@pytest.mark.parametrize(
    ("means", "sds"), [([0.3], [1e-7]), ([-40.0, 3.0], [1e-3, 2e-3]), ([0.0, 30.0], [3.0, 0.2])]
)
def test_quadrature_integrates_every_peak(means, sds):
    components = stats.norm(np.array(means), np.array(sds))
    quadrature = integrate_peaks(lambda t: (special.logsumexp(components.logpdf(t[:, None]), 1), t))
    assert quadrature.has_converged and quadrature.log_integral == pytest.approx(np.log(len(means)), abs=1e-8)
    probabilities = np.array([0.1, 0.4, 0.8])
    actual = components.cdf(quadrature.compute_quantiles(probabilities)[:, None]).mean(1)
    assert actual == pytest.approx(probabilities, abs=5e-3)


@pytest.mark.parametrize(
    "log_integrand",
    [lambda t: t, lambda t: np.where(t < 0.1, -(t**2), np.nan), lambda t: np.full_like(t, -np.inf)],
    ids=["divergent", "nan", "zero"],
)
def test_quadrature_reports_failure(log_integrand):
    assert not integrate_peaks(lambda t: (log_integrand(t), t)).has_converged
