"""Labelled input gives the same result as aligned arrays."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import stats

import bayesjax as bj

KEY, PRIOR = jax.random.key(0), bj.sun.normal(0.0, 2.0)
RNG = np.random.default_rng(0)
X = pd.DataFrame({"age": RNG.normal(size=8), "dose": RNG.normal(size=8)}, list("abcdefgh"))
LATENT = X["dose"] + RNG.normal(size=8)
CODES = np.array([0, 1, 2, 2, 1, 0, 0, 2])
SWAPPED = ["dose", "age"]


def assert_same_distribution(actual, expected):
    for name in "xi", "Omega", "Delta", "gamma", "Gamma":
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), atol=1e-10, equal_nan=False
        )


def test_rows_priors_and_new_columns_are_aligned(count_compilations):
    expected = bj.sun.probit(X.to_numpy(), LATENT.to_numpy() > 0, prior=bj.sun.normal([1, 0], [1, 3]))
    prior = bj.sun.normal({"dose": 0, "age": 1}, pd.Series({"age": 1, "dose": 3}))
    posterior = bj.sun.probit(X, LATENT[::-1] > 0, prior=prior)
    assert_same_distribution(posterior, expected)
    assert posterior.names == ("age", "dose") and posterior.marginal([1]).names == ("dose",)

    predictions = expected.predict(KEY, X.to_numpy())
    assert np.isfinite(predictions).all()
    assert count_compilations(lambda: posterior.predict(KEY, X)) == 0
    for new in X[SWAPPED].assign(note="text"), pl.DataFrame(X[SWAPPED].to_dict("list")):
        np.testing.assert_allclose(posterior.predict(KEY, new), predictions)
    with pytest.raises(ValueError, match=r"X_new lacks the columns \['age'\]"):
        posterior.predict(KEY, X.rename(columns={"age": "years"}))
    with pytest.raises(ValueError, match="prior and X have different labels"):
        bj.sun.probit(X.rename(columns={"age": "years"}), LATENT > 0, prior=prior)


def test_later_batches_are_aligned_with_the_first():
    y = LATENT.clip(0)
    combined, first = bj.sun.tobit(X, y, prior=PRIOR), bj.sun.tobit(X[:6], y[:6], prior=PRIOR)
    assert_same_distribution(first.update(X[SWAPPED][6:], y[6:][::-1]), combined)
    assert_same_distribution(bj.sun.tobit(X[SWAPPED][6:], y[6:], prior=first), combined.marginal([1, 0]))


def test_row_limits_are_aligned_and_required_for_new_rows():
    lower = pd.Series(np.repeat([-0.5, 0.5], 4), X.index)
    y = np.maximum(LATENT, lower)
    combined = bj.sun.tobit(X, y, lower=lower[::-1], prior=PRIOR)
    first = bj.sun.tobit(X[:6], y[:6], lower=lower[:6], prior=PRIOR)
    assert_same_distribution(first.update(X[6:], y[6:], lower=0.5), combined)
    with pytest.raises(ValueError, match="pass lower= for the new rows"):
        combined.predict(KEY, X)
    # At x = 0 the prediction is E max(lower, e), whatever the coefficients.
    expected = lower * stats.norm.cdf(lower) + stats.norm.pdf(lower)
    uncensored = bj.sun.tobit(X, y, lower=lower - 10, prior=PRIOR)
    np.testing.assert_allclose(uncensored.predict(KEY, 0 * X, lower=lower[::-1]), expected)


def test_rounded_response_is_censored_by_both_tobits():
    lower = np.log(0.5)
    y = np.maximum(LATENT, lower).round(5).astype("float32")
    assert bj.sun.tobit(X, y, lower=lower, prior=PRIOR).latent_dim == (lower > LATENT).sum() > 0
    sampler = bj.gibbs.tobit(X, y, lower=lower, sigma=1.0, prior=PRIOR)
    assert sampler.model.observations.discrete_count == (lower > LATENT).sum()


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (CODES + 1, (1, 2, 3)),
        ((CODES + 1).astype(np.uint8)[:, None], (1, 2, 3)),
        (np.array(["1", "2", "3"])[CODES], (1, 2, 3)),
        (10 * CODES + 10, (10, 20, 30)),
        (np.array(["bus", "car", "tram"])[CODES], ("bus", "car", "tram")),
        (pd.Categorical.from_codes(CODES + 1, ["unused", "low", "mid", "high"]), ("low", "mid", "high")),
        (pl.Series(np.array(["z", "y", "x"])[CODES], dtype=pl.Enum(["z", "y", "x"])), ("z", "y", "x")),
    ],
)
def test_class_labels_add_no_empty_class(y, classes):
    posterior = bj.sun.multinomial_probit(X, y, prior=PRIOR)
    expected = bj.sun.multinomial_probit(X, CODES, prior=PRIOR)
    assert posterior.classes == classes
    np.testing.assert_array_equal(posterior.factor.design, expected.factor.design)
    # A later batch keeps the coding, though it lacks the first class.
    expected = expected.update(X[1:3], CODES[1:3])
    for later in posterior.update(X[1:3], y[1:3]), bj.sun.multinomial_probit(X[1:3], y[1:3], prior=posterior):
        np.testing.assert_array_equal(later.factor.design, expected.factor.design)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (2 * CODES, {}, "num_classes=3 to leave those out, or num_classes=5"),
        (np.array(["low", "mid", "high"])[CODES], {"kind": "sequential"}, "order of the classes"),
        (pd.Series(["a", None, "b", "b"] * 2, X.index), {}, "missing value at index 1"),
    ],
)
def test_ambiguous_class_labels_raise(y, options, message):
    with pytest.raises(ValueError, match=message):
        bj.sun.multinomial_probit(X, y, prior=PRIOR, **options)


def test_class_axes_of_design_and_covariance_are_aligned():
    modes, design = ["bus", "car", "tram"], RNG.normal(size=(8, 3, 2))
    cov = pd.DataFrame(np.diag([1.0, 2.0, 3.0]) + 0.5, modes, modes)
    expected = bj.sun.multinomial_probit(design, CODES, kind="discrete_choice", cov=cov.values, prior=PRIOR)
    labeled = xr.DataArray(design, {"row": X.index, "mode": modes, "column": X.columns})
    for y, given in (np.array(modes)[CODES], labeled[:, [2, 0, 1]]), (CODES + 1, labeled):
        actual = bj.sun.multinomial_probit(given, y, kind="discrete_choice", cov=cov.iloc[::-1], prior=PRIOR)
        assert_same_distribution(actual, expected)

    outcomes = pd.DataFrame(design[..., 0] > 0, X.index, modes)
    expected = bj.sun.multivariate_probit(X.values, outcomes.values, cov=cov.values, prior=PRIOR)
    actual = bj.sun.multivariate_probit(X, outcomes[::-1], cov=cov.iloc[::-1, ::-1], prior=PRIOR)
    np.testing.assert_array_equal(actual.factor.noise.to_dense(), expected.factor.noise.to_dense())


def test_conjugate_and_gibbs_align_rows_and_priors():
    variances, sd = pd.Series(np.arange(1.0, 9), X.index), pd.Series({"dose": 3.0, "age": 1.0})
    expected = bj.sun.conjugate(prior=PRIOR, y1=LATENT, X1=X, Sigma1=variances, X0=X)
    actual = bj.sun.conjugate(prior=PRIOR, y1=LATENT[::-1], X1=X, Sigma1=variances[::-1], X0=X[SWAPPED])
    assert_same_distribution(actual, expected)

    expected = bj.gibbs.linear(X.values, LATENT.values, prior=(0, [1, 3]), variance_prior=(3, 2)).model
    for prior in (0, sd), bj.sun.normal(0, sd):
        model = bj.gibbs.linear(X, LATENT[::-1], prior=prior, variance_prior={"scale": 2, "shape": 3}).model
        assert model.log_density(np.ones(3)) == pytest.approx(expected.log_density(np.ones(3)))


def test_gaussian_arguments_are_aligned():
    cov = pd.DataFrame(np.diag([1.0, 100.0]), columns=["bond", "stock"])
    result = bj.gaussian.log_probability(KEY, 0.0, cov, upper={"stock": 10.0, "bond": 1.0})
    assert result.log_z == pytest.approx(2 * stats.norm.logcdf(1))


def test_compare_rejects_other_observations():
    y = (LATENT > 0) * 1.0
    probit = bj.sun.probit(X, y, prior=PRIOR)
    result = probit.evidence(KEY)
    bj.compare({"first": result, "reversed": bj.sun.probit(X[::-1], y, prior=PRIOR).evidence(KEY)})
    with pytest.raises(ValueError, match="different observations"):
        bj.compare({"first": result, "second": bj.sun.probit(X, X["age"] > 0, prior=PRIOR).evidence(KEY)})
    with pytest.raises(ValueError, match="probability mass"):
        bj.compare({"mass": result, "density": bj.sun.tobit(X, y, lower=None, prior=PRIOR).evidence(KEY)})
    for model in probit.to_model(), bj.gibbs.probit(X, y, prior=PRIOR).model:
        assert model.prior_is_normalized and model.coords == {"column": ["age", "dose"]}
        jax.tree.map(np.testing.assert_array_equal, model.observations, result.observations)


def test_results_keep_their_own_copy_of_arrays():
    y, lower = np.abs(LATENT.to_numpy()), np.zeros(8)
    holders = bj.sun.tobit(X, y, lower=lower, prior=PRIOR), bj.gibbs.mixture(y, 2), bj.Draws({"y": y})
    for leaf in jax.tree.leaves(holders):
        assert not (np.shares_memory(leaf, y) or np.shares_memory(leaf, lower))


def test_tobit_with_unknown_sigma_keeps_labels_and_observations():
    lower = pd.Series(np.repeat([-0.5, 0.5], 4), X.index)
    posterior = bj.sun.tobit(X, np.maximum(LATENT, lower), dist.HalfNormal(1.0), lower=lower, prior=PRIOR)
    for holder in posterior.to_model(), posterior.given(1.0).likelihood:
        assert holder.observations.discrete_count == (lower > LATENT).sum()
    with pytest.raises(ValueError, match="pass lower= for the new rows"):
        posterior.predict(KEY, X)
