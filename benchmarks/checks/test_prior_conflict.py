"""A prior that conflicts with the data gives one mode near each, and possibly more between them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import bayesjax as bj
from bayesjax.core.prior_scan import scan_prior
from bayesjax.search.mode_search import find_model_modes

KEY = jax.random.key(0)
ROW_COUNT, PRIOR_SD = 50, 5.0
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
ONES = np.ones((ROW_COUNT, 1))
LOG_VARIANCE, STEP = np.linspace(-12, 32, 22001, retstep=True)


def compute_log_terms(y, X=ONES, prior_sd=PRIOR_SD):
    """The trapezoid rule's terms over the log variance, whose prior is InverseGamma(2, 2)."""
    left, singular, _ = np.linalg.svd(X * prior_sd, full_matrices=False)
    inside, variance = y @ left, np.exp(LOG_VARIANCE)
    return (
        stats.norm.logpdf(inside, 0, np.sqrt(variance[:, None] + singular**2)).sum(1)
        - np.sum((y - left @ inside) ** 2) / variance / 2
        - (len(y) - len(singular)) * np.log(2 * np.pi * variance) / 2
        + stats.invgamma.logpdf(variance, 2, scale=2)
        + np.log(variance * STEP)
    )


def compute_log_evidence(*args, **kwargs):
    return special.logsumexp(compute_log_terms(*args, **kwargs))


def find_mean_with_probability(probability, noise=NOISE):
    """The sample mean at which the mode with the inflated variance has this posterior probability."""

    def compute_excess(mean):
        X = np.ones((len(noise), 1))
        return special.softmax(compute_log_terms(mean + noise, X))[LOG_VARIANCE > 4].sum() - probability

    return optimize.brentq(compute_excess, 50, 5000)


BALANCED_MEAN = find_mean_with_probability(0.3)
# The data's mode dominates; both matter; the prior's mode dominates.
MEANS = (100.0, BALANCED_MEAN, 125.0)


def log_likelihood(params, data):
    return dist.Normal(data["X"] @ params["beta"], params["variance"] ** 0.5).log_prob(data["y"]).sum()


def make_model(y, X=ONES, prior_sd=PRIOR_SD):
    priors = {"beta": dist.Normal(np.zeros(X.shape[1]), prior_sd), "variance": dist.InverseGamma(2.0, 2.0)}
    return bj.Model.from_priors(priors, log_likelihood, {"X": X, "y": y})


def compute_laplace_mass(model, key=KEY):
    with jax.enable_x64(True):
        modes = find_model_modes(key, model, scan_prior(model))
    assert modes.status == bj.Status.OK
    return special.logsumexp(modes.log_mass)


def test_smc_finds_both_modes(assert_right):
    y = MEANS[0] + NOISE
    assert_right(bj.smc(KEY, make_model(y), tol=0.05), compute_log_evidence(y), tol=0.05)


def test_gaussian_formula_finds_both_modes():
    y = MEANS[0] + NOISE
    prior = {"Intercept": (0.0, PRIOR_SD), "sigma": dist.HalfCauchy(5.0)}
    sigma = np.exp(LOG_VARIANCE / 2)
    log_ratio = (
        stats.halfcauchy.logpdf(sigma, 0, 5) - stats.invgamma.logpdf(sigma**2, 2, scale=2) - np.log(2 * sigma)
    )
    expected = special.logsumexp(compute_log_terms(y) + log_ratio)
    assert bj.evidence(KEY, bj.regression("y ~ 1", {"y": y}, prior=prior)).log_z == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("mean", [*MEANS, 5e6])
def test_evidence_finds_both_modes(mean, assert_right):
    for seed in range(4):
        result = bj.evidence(jax.random.key(seed), make_model(mean + NOISE))
        assert_right(result, compute_log_evidence(mean + NOISE))


def test_evidence_ignores_draws_from_minor_mode(assert_right):
    y, rng = 125 + NOISE, np.random.default_rng(1)
    sampler_draws = {
        "beta": rng.normal(120, 0.7, (4, 500, 1)),
        "variance": rng.lognormal(3, 0.3, (4, 500)),
    }
    with pytest.warns(bj.EvidenceWarning, match="did not use the draws"):
        assert_right(bj.evidence(KEY, make_model(y), draws=sampler_draws), compute_log_evidence(y))


def test_tempering_starts_at_modes(assert_right):
    for mean in MEANS:
        assert_right(
            bj.evidence(KEY, make_model(mean + NOISE), method="smc"), compute_log_evidence(mean + NOISE)
        )


def test_search_finds_dominant_mode_between_the_extremes():
    X = np.column_stack([np.ones(ROW_COUNT), 300 * stats.zscore(np.sin(np.arange(ROW_COUNT)))])
    y = X @ [160.0, 80.0] + NOISE
    log_terms = compute_log_terms(y, X)
    (peaks,) = np.nonzero((log_terms[1:-1] > log_terms[:-2]) & (log_terms[1:-1] > log_terms[2:]))
    assert len(peaks) == 3 and np.argmax(log_terms[peaks]) == 1
    assert compute_laplace_mass(make_model(y, X)) == pytest.approx(special.logsumexp(log_terms), abs=0.1)


def test_search_combines_modes_of_independent_groups():
    def log_density(x):
        log_priors = dist.Normal(0, PRIOR_SD).log_prob(x[0]) + np.log(4) - 2 * x[1] - 2 * jnp.exp(-x[1])
        return log_priors.sum() + dist.Normal(x[0], jnp.exp(x[1] / 2)).log_prob(y).sum()

    y = np.array([100.0, 125.0, 95.0]) + NOISE[:, None]
    model = bj.Model.from_log_density(log_density, np.zeros((2, 3)))
    assert compute_laplace_mass(model) == pytest.approx(sum(map(compute_log_evidence, y.T)), abs=0.2)


def test_search_leaves_heavy_tailed_prior_for_distant_likelihood():
    def student_log_likelihood(params, y):
        return dist.StudentT(4.0, params["mean"]).log_prob(y).sum()

    y = 1e6 + NOISE
    model = bj.Model.from_priors({"mean": dist.Cauchy()}, student_log_likelihood, y)
    grid, step = np.linspace(1e6 - 2, 1e6 + 2, 401, retstep=True)
    log_terms = stats.t.logpdf(y, 4, grid[:, None]).sum(1) + stats.cauchy.logpdf(grid) + np.log(step)
    assert compute_laplace_mass(model) == pytest.approx(special.logsumexp(log_terms), abs=0.05)


@pytest.mark.parametrize("prior_sd", [750.0, 550.0, 400.0])
def test_evidence_covers_both_modes_of_crossed_hierarchy(prior_sd, assert_right):
    y = 1e4 + np.random.default_rng(2).normal(size=(8, 8))
    rows, columns = np.kron(np.eye(8), np.ones((8, 8))), np.kron(np.ones((8, 8)), np.eye(8))
    eigenvalues, eigenvectors = np.linalg.eigh(rows + columns)
    variance = 1 + np.exp(LOG_VARIANCE)[:, None] * eigenvalues.round()
    variance[:, -1] += y.size * prior_sd**2
    log_terms = stats.norm.logpdf(y.ravel() @ eigenvectors, 0, np.sqrt(variance)).sum(1)
    log_terms += stats.halfcauchy.logpdf(np.exp(LOG_VARIANCE / 2)) + LOG_VARIANCE / 2 + np.log(STEP / 2)

    def log_prior(params, data):
        effects = dist.Normal(jnp.array([[params["mean"]], [0.0]]), params["sd"]).log_prob(params["effects"])
        mean = dist.Normal(0.0, data["prior_sd"]).log_prob(params["mean"])
        return effects.sum() + mean + dist.HalfCauchy(1.0).log_prob(params["sd"])

    def crossed_log_likelihood(params, data):
        return dist.Normal(params["effects"][0][:, None] + params["effects"][1]).log_prob(data["y"]).sum()

    supports = {"mean": bj.real(), "sd": bj.positive(), "effects": bj.real(2, 8)}
    data = {"y": y, "prior_sd": prior_sd}
    model = bj.Model(supports, log_prior, crossed_log_likelihood, data, prior_is_normalized=True)
    assert_right(bj.evidence(KEY, model), special.logsumexp(log_terms))


@pytest.mark.parametrize("mean", MEANS)
def test_chib_jumps_between_modes(mean, assert_right):
    sampler = bj.gibbs.linear(ONES, mean + NOISE, prior=(0.0, PRIOR_SD), variance_prior=(2.0, 2.0))
    assert_right(bj.chib(KEY, sampler), compute_log_evidence(mean + NOISE))


def test_reversible_jump_covers_both_modes_and_normalizes_prior():
    def log_prior(params, data):
        log_density = dist.InverseGamma(2.0, 2.0).log_prob(params["variance"])
        return log_density - 0.5 * jnp.sum((params["beta"] / data["prior_sd"]) ** 2)

    y, supports = BALANCED_MEAN + NOISE, {"beta": bj.real(1), "variance": bj.positive()}
    data = {"X": ONES, "y": y, "prior_sd": PRIOR_SD}
    narrow = bj.Model(supports, log_prior, log_likelihood, data, normalize_prior=True)
    models = {"narrow": narrow, "wide": narrow.with_data(data | {"prior_sd": 100.0})}
    estimate = bj.reversible_jump(KEY, models).log_bayes_factor("narrow", "wide")
    expected = compute_log_evidence(y) - compute_log_evidence(y, prior_sd=100.0)
    assert estimate.value == pytest.approx(expected, abs=4 * estimate.stderr)


def test_nuts_visits_modes_in_proportion_to_mass():
    draws = bj.nuts(KEY, make_model(BALANCED_MEAN + NOISE))
    assert draws.status == bj.Status.OK
    assert np.mean(np.log(draws["variance"]) > 4) == pytest.approx(0.3, abs=4 * np.sqrt(0.21 / draws.ess))


@pytest.mark.parametrize("mean", MEANS)
def test_tobit_quadrature_covers_both_modes(mean, assert_right):
    y, prior = mean + NOISE, bj.sun.normal(0.0, PRIOR_SD)
    result = bj.sun.tobit(ONES, y, variance=dist.InverseGamma(2.0, 2.0), prior=prior).evidence(KEY)
    assert_right(result, compute_log_evidence(y), truth_error=1e-6)
    assert result.observations.count == ROW_COUNT
