"""The evidence of formula models: each family, transformations, fallbacks and hard posteriors."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import bayesjax as bj

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(size=60), "g": list("abc") * 20, "time": RNG.uniform(1, 2, 60)})
FRAME["y"] = FRAME.x + (FRAME.g == "b") + RNG.normal(size=60)
FRAME = FRAME.assign(
    high=FRAME.y > 0.5,
    events=RNG.poisson(np.exp(FRAME.y / 3)),
    cut=FRAME.y.clip(0, 2),
    band=pd.cut(FRAME.y, [-9, 0, 1.5, 9], labels=["low", "mid", "top"]),
)
INTERCEPTS, SIGNS = np.arange(-4, 4, 0.01)[:, None], 2 * FRAME.high.to_numpy() - 1
FAMILIES = {
    "probit": ("high", {}, stats.norm.logcdf(SIGNS * INTERCEPTS)),
    "logit": ("high", {}, special.log_expit(SIGNS * INTERCEPTS)),
    "poisson": (
        "events",
        {"exposure": "time"},
        stats.poisson.logpmf(FRAME.events.to_numpy(), FRAME.time.to_numpy() * np.exp(INTERCEPTS)),
    ),
    "tobit": (
        "cut",
        {"upper": 2},
        np.select(
            [FRAME.cut.to_numpy() == 0, FRAME.cut.to_numpy() == 2],
            [stats.norm.logcdf(0, INTERCEPTS, 1.5), stats.norm.logsf(2, INTERCEPTS, 1.5)],
            stats.norm.logpdf(FRAME.cut.to_numpy(), INTERCEPTS, 1.5),
        ),
    ),
}


def build_intercept_model(family):
    """Return the model, its log Z, and the derivative of log Z in the log of the prior sd."""
    response, options, log_likelihoods = FAMILIES[family]
    prior = {"Intercept": (0.5, 2.0)} | ({"sigma": 1.5} if family == "tobit" else {})
    log_terms = log_likelihoods.sum(1) + stats.norm.logpdf(INTERCEPTS[:, 0], 0.5, 2) + np.log(0.01)
    gradient = special.softmax(log_terms) @ (INTERCEPTS[:, 0] - 0.5) ** 2 / 4 - 1
    model = bj.regression(f"{response} ~ 1", FRAME, family, prior=prior, **options)
    return model, special.logsumexp(log_terms), gradient


def scale_prior(model, log_scale):
    return model.with_data(model.data | {"prior_sd": jax.numpy.exp(log_scale) * model.data["prior_sd"]})


@pytest.mark.parametrize("family", FAMILIES)
def test_log_z_matches_quadrature(family, assert_right):
    model, expected, _ = build_intercept_model(family)
    result = bj.evidence(KEY, model, num_posterior_draws=3000)
    assert_right(result, expected)
    assert (result.method == "conjugate") == (family in ("probit", "tobit")) == result.draws.exact
    assert result.draws["beta"].shape == (1, 3000, 1)


@pytest.mark.parametrize("family", ["probit", "tobit"])
def test_traced_log_z_and_gradient_match_quadrature(family, assert_right):
    model, expected, expected_gradient = build_intercept_model(family)
    plan = bj.build_plan(KEY, model) if family == "tobit" else None

    def compute_log_z(log_scale):
        result = bj.evidence(KEY, scale_prior(model, log_scale), plan=plan)
        return result.log_z, result

    gradient, result = jax.jit(jax.grad(compute_log_z, has_aux=True))(0.0)
    assert result.method == "conjugate" and result.draws.exact
    assert_right(result, expected)
    assert gradient == pytest.approx(expected_gradient, rel=1e-3)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("band", "multinomial_probit")])
def test_conjugate_method_agrees_with_importance_sampling(response, family, assert_right):
    model = bj.regression(f"{response} ~ x", FRAME, family)
    conjugate, general = bj.evidence(KEY, model), bj.evidence(KEY, model, method="importance_sampling")
    assert conjugate.method == "conjugate"
    assert_right(conjugate, general.log_z, truth_error=general.stderr)
    actual, expected = conjugate.draws.to_frame(), general.draws.to_frame()
    stderr = np.sqrt(1 / conjugate.draws.ess + 1 / general.draws.ess)
    assert ((actual.mean() - expected.mean()).abs() < 4 * expected.std() * stderr).all()
    assert ((actual.std() / expected.std() - 1).abs() < 4 * stderr / np.sqrt(2)).all()


@pytest.mark.parametrize("family", ["probit", "logit"])
def test_separated_data_matches_quadrature(family, assert_right):
    frame = FRAME.assign(high=FRAME.x > 0)
    model = bj.regression("high ~ x", frame, family, prior={"Intercept": (0, 10), "x": (0, 30)})
    intercepts, slopes = np.arange(-50, 50, 0.1), np.arange(0, 200, 0.5)[:, None]
    log_cdf = special.log_ndtr if family == "probit" else special.log_expit
    log_terms = stats.norm.logpdf(intercepts, 0, 10) + stats.norm.logpdf(slopes, 0, 30) + np.log(0.05)
    for x in frame.x:
        log_terms += log_cdf(np.sign(x) * (intercepts + slopes * (x - frame.x.mean())))
    result = bj.evidence(KEY, model)
    assert_right(result, special.logsumexp(log_terms))
    assert (result.method == "conjugate") == (family == "probit")


def test_general_methods_run_if_the_conjugate_method_does_not_apply(assert_right):
    model = bj.regression("y ~ x", FRAME)
    result = bj.evidence(KEY, model.with_data(model.data | {"y": model.data["y"] + 1, "offset": np.ones(60)}))
    assert result.method == "importance_sampling"
    assert_right(result, bj.evidence(KEY, model).log_z)


def test_nan_data_gives_a_failure_status_under_jit():
    model = bj.regression("y ~ x", FRAME)
    estimate = jax.jit(lambda X: bj.evidence(KEY, model.with_data(model.data | {"X": X})))
    assert estimate(model.data["X"]).reliable and not estimate(np.nan * model.data["X"]).reliable


def test_unnormalized_sigma_prior_raises():
    class UnnormalizedHalfNormal(dist.HalfNormal):
        def log_prob(self, value):
            return super().log_prob(value) + 1

    with pytest.raises(ValueError, match="normalize_prior"):
        bj.evidence(KEY, bj.regression("y ~ x", FRAME, prior={"sigma": UnnormalizedHalfNormal(1.0)}))


def test_hyperparameter_searches_use_the_conjugate_method():
    def build(scale):
        return bj.regression("y ~ x", FRAME, prior_scale=scale)

    def compute_log_z(scale):
        return bj.evidence(KEY, build(scale)).log_z

    null, scales = bj.regression("y ~ 1", FRAME), np.array([0.3, 2.0])
    sensitivity = bj.prior_sensitivity(KEY, build, lambda _: null, scales)
    expected = [compute_log_z(scale) - bj.evidence(KEY, null).log_z for scale in scales]
    assert sensitivity.log_bayes_factor == pytest.approx(expected, abs=1e-6)
    gradients = [(compute_log_z(scale + 1e-4) - compute_log_z(scale - 1e-4)) / 2e-4 for scale in scales]
    assert sensitivity.gradient == pytest.approx(gradients, rel=1e-3)
    fit = bj.empirical_bayes(KEY, lambda log_scale: build(jax.numpy.exp(log_scale)), 0.0)
    assert fit.evidence.method == "conjugate"
    assert fit.evidence.log_z > max(map(compute_log_z, np.geomspace(0.2, 2, 12))) - 0.01


def test_multinomial_probit_matches_quadrature_and_predicts_levels(assert_right):
    counts, grid = np.array([15, 50, 25]), np.linspace(-3, 3, 61)
    utilities = np.pad(np.dstack(np.meshgrid(grid, grid)).reshape(-1, 2), ((0, 0), (1, 0)))
    nodes, weights = special.roots_hermitenorm(40)
    cdfs = special.ndtr((utilities[:, :, None] - utilities[:, None])[..., None] + nodes)
    probabilities = cdfs.prod(2) / special.ndtr(nodes) @ weights / weights.sum()
    log_prior = stats.multivariate_normal.logpdf(utilities[:, 1:], cov=2.5**2 * (np.eye(2) + 1) / 2)
    log_terms = np.log(probabilities) @ counts + log_prior + 2 * np.log(0.1)
    for levels in "cab", "abc":
        frame = pd.DataFrame({"y": pd.Categorical(np.repeat(list("abc"), counts), list(levels))})
        model = bj.regression("y ~ 1", frame, "multinomial_probit")
        result = bj.evidence(KEY, model)
        assert result.method == "conjugate"
        assert_right(result, special.logsumexp(log_terms))
    prediction = model.predict(KEY, frame[:1], result)
    actual, expected = prediction.to_frame(), special.softmax(log_terms) @ probabilities
    stderr = np.sqrt(expected * (1 - expected) / counts.sum() / result.draws.ess)
    assert (abs(actual[list("abc")].iloc[0] - expected) < 4 * stderr).all()
    assert np.exp(prediction.log_density(["b"])) == pytest.approx(actual.b.iloc[0], rel=1e-3)


def test_probit_selection_matches_the_evidence_of_each_formula():
    frame = FRAME.assign(high=np.where(FRAME.high, "yes", "no"))
    null, full = (bj.evidence(KEY, bj.regression(f"high ~ {terms}", frame, "probit")) for terms in "1g")
    relabeled = frame.assign(g=pd.Categorical(frame.g, ["unused", "c", "a", "b"])).sample(
        frac=1, random_state=0
    )
    selection = bj.regression("high ~ g", relabeled, "probit").select(KEY, tol=0.01)
    stderr = np.hypot(selection.stderr[0], np.hypot(full.stderr, null.stderr) / 4)
    assert selection.reliable and stderr < 0.02
    expected = special.expit(full.log_z - null.log_z)
    assert selection.inclusion_probability[0] == pytest.approx(expected, abs=4 * stderr)
    assert list(selection.predict(KEY, FRAME[:2]).to_frame()) == ["no", "yes"]


def test_batch_with_a_plan_is_conjugate_and_isolates_an_exact_fit():
    model = bj.regression("y ~ x", FRAME)
    responses = np.array([FRAME.y, FRAME.y[::-1], 2 * FRAME.x])
    with pytest.warns(bj.EvidenceWarning, match="ROUNDING in 1 of 3"):
        result = bj.evidence_batch(KEY, model, {"y": responses}, plan=bj.build_plan(KEY, model))
    expected = [bj.evidence(KEY, model.with_data(model.data | {"y": y})).log_z for y in responses[:2]]
    assert list(result.method[:2]) == ["conjugate"] * 2
    assert result.log_z[:2] == pytest.approx(expected, abs=1e-8)


def test_wide_probit_has_exact_draws_and_matches_prior_sampling(assert_right):
    generator, y = np.random.default_rng(1), np.arange(6) % 2
    frame = pd.DataFrame(generator.normal(size=(6, 20))).add_prefix("x").assign(y=y)
    model = bj.regression("y ~ 0 + .", frame, "probit")
    predictors = (generator.normal(size=(200_000, 20)) * model.data["prior_sd"]) @ model.data["X"].T
    likelihoods = special.ndtr((2 * y - 1) * predictors).prod(1)
    result = bj.evidence(KEY, model)
    assert result.method == "conjugate" and result.draws.exact
    assert_right(result, np.log(likelihoods.mean()), truth_error=stats.sem(likelihoods) / likelihoods.mean())
    actual, weights = result.draws["beta"][0] @ model.data["X"].T, likelihoods / likelihoods.sum()
    stderr = actual.std(0) * np.sqrt(1 / len(actual) + weights @ weights)
    assert (abs(actual.mean(0) - weights @ predictors) < 4 * stderr).all()
