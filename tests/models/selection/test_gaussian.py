import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import betaln, softmax

import bayesjax as bj
from bayesjax.models.selection import candidates, enumeration, g_prior, tempered_gibbs

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(30, 8)) @ (np.eye(8) + 0.4) * 10.0 ** np.arange(-3, 5) + 3
Y = 700 * X[:, 0] - 0.4 * X[:, 3] + GENERATOR.normal(size=30)
GROUPS = [[0], [1, 4, 5], [2], [3, 6]]
GROUPED = {"forced": [7], "groups": {"a": [1, 4, 5], "b": [3, 6]}}


def fit_all_models(groups, forced):
    """Inclusion probabilities, mean coefficients and the largest model probability, by least squares."""
    centred, scores, masks, betas = (X - X.mean(0)) / X.std(0), [], [], []
    for model in itertools.product([False, True], repeat=len(groups)):
        columns, beta = [*forced, *itertools.chain(*itertools.compress(groups, model))], np.zeros(8)
        beta[columns] = np.linalg.lstsq(centred[:, columns], Y - Y.mean())[0]
        unexplained = np.var(Y - centred @ beta) / np.var(Y)
        prior = betaln(1 + sum(model), 1 + len(groups) - sum(model))
        scores.append(prior + (29 - len(columns)) / 2 * np.log(31) - 29 / 2 * np.log(1 + 30 * unexplained))
        masks.append(np.isin(range(8), columns))
        betas.append(30 / 31 * beta / X.std(0))
    return softmax(scores) @ masks, softmax(scores) @ betas, softmax(scores).max()


@pytest.mark.parametrize("levels", [2, 15])
def test_enumeration_matches_least_squares_fits(levels, monkeypatch):
    monkeypatch.setattr(enumeration, "_LEVELS_PER_CHUNK", levels)
    result, (inclusion, mean, max_probability) = (
        bj.selection.linear(KEY, X, Y, **GROUPED),
        fit_all_models(GROUPS, [7]),
    )
    np.testing.assert_allclose(result.inclusion_probability, inclusion, rtol=1e-9)
    np.testing.assert_allclose(result.coefficient_mean, mean, rtol=1e-8)
    assert next(iter(result.probability.values())) == pytest.approx(max_probability)
    draws = result.sample(KEY, 4096)
    assert np.all(np.abs(draws["beta"][0].mean(0) - mean) < 4 * draws["beta"][0].std(0) / 64)
    assert np.all((draws["beta"] != 0) == draws["included"])


def select_us_crime():
    frame = pd.DataFrame(bj.datasets.load("uscrime"))
    frame = frame.apply(lambda column: column if column.name == "So" else np.log(column))
    return bj.selection.linear(KEY, frame.drop(columns="y"), frame["y"], model_prior="uniform")


def test_us_crime_matches_published_table():
    result = select_us_crime()
    # These agree with the R package BMS to the digits shown.
    np.testing.assert_allclose(
        result.inclusion_probability[:4], [0.850362, 0.230689, 0.977586, 0.665487], atol=1e-6
    )
    assert result.log_bayes_factor == pytest.approx(17.861193, abs=1e-6)
    assert bj.decide(result).choice == ("M", "Ed", "Po1", "NW", "U2", "Ineq", "Prob")


def test_sampler_matches_least_squares_fits():
    result, (inclusion, mean, max_probability) = (
        bj.selection.linear(KEY, X, Y, method="tempered_gibbs", **GROUPED),
        fit_all_models(GROUPS, [7]),
    )
    assert result.status is bj.Status.OK
    assert np.all(np.abs(result.inclusion_probability - inclusion) < 4 * result.stderr + 1e-9)
    np.testing.assert_allclose(result.coefficient_mean * X.std(0), mean * X.std(0), atol=0.01)
    assert next(iter(result.probability.values())) == pytest.approx(max_probability, abs=0.03)


@pytest.mark.parametrize("method", ["enumeration", "tempered_gibbs"])
def test_posterior_equals_prior_for_constant_likelihood(method):
    result = bj.selection.linear(KEY, X, Y, 1e-12, bj.selection.bernoulli(0.2), method=method, **GROUPED)
    np.testing.assert_allclose(result.inclusion_probability, [0.2] * 7 + [1], atol=1e-6)
    sizes = bj.selection.linear(KEY, X, Y, 1e-12, method=method, **GROUPED).size_probability
    np.testing.assert_allclose(sizes, 0.2, atol=0.015)


@pytest.mark.parametrize("method", ["enumeration", "tempered_gibbs"])
def test_duplicate_columns_have_equal_inclusion_probability(method):
    result = bj.selection.linear(
        KEY, X[:, [0, 1, 0, 3, 4, 5, 6, 7]], Y + 1e4 * X[:, 0], method=method, **GROUPED
    )
    assert result.status is bj.Status.OK
    assert np.all(np.abs(result.inclusion_probability[[0, 2]] - 0.5) < 4 * result.stderr[0] + 1e-6)


def test_sampler_without_gram_matrix_increases_capacity(monkeypatch):
    monkeypatch.setattr(tempered_gibbs, "_MAX_GRAM_COLUMNS", 0)
    monkeypatch.setattr(tempered_gibbs, "_INITIAL_CAPACITY", 4)
    result = bj.selection.linear(KEY, X, Y, method="tempered_gibbs", tol=0.01)
    inclusion, _, _ = fit_all_models([[column] for column in range(8)], [])
    assert result.status is bj.Status.OK and result.max_size == 8
    assert np.all(np.abs(result.inclusion_probability - inclusion) < 4 * result.stderr + 1e-9)


def simulate_dense_regression():
    """33 of 36 columns have equal effects, so small subsets explain little."""
    values = np.random.default_rng(1).normal(size=(80, 37))
    return values[:, :36], 3 * values[:, :33].sum(1) + values[:, 36]


def test_nested_model_search_finds_dense_mode():
    design, y = simulate_dense_regression()
    parsed = candidates.parse_candidates(design, design, None, {"pair": [0, 20]})
    reduced = g_prior.reduce_regression(design, y, parsed, 1e4)
    model = tempered_gibbs._find_best_nested_model(reduced, np.zeros(36), 36)
    assert parsed.expand_to_columns(model, True).tolist() == [True] * 33 + [False] * 3
    assert tempered_gibbs._find_best_nested_model(reduced, np.zeros(36), 10) @ reduced.widths <= 10


def test_predictive_of_dominant_model_is_student_t():
    x, y, x_new = X[:, 3], Y + 50 * X[:, 3], np.array([-20.0, 3.0])
    slope, sum_of_squares = np.polyfit(x, y, 1)[0], 30 * x.var()
    scale = np.sqrt(
        (30 * y.var() - 30 / 31 * slope**2 * sum_of_squares)
        / 29
        * (1 + 1 / 30 + 30 / 31 * (x_new - x.mean()) ** 2 / sum_of_squares)
    )
    expected = stats.t(29, y.mean() + 30 / 31 * slope * (x_new - x.mean()), scale)
    predicted = bj.selection.linear(KEY, x[:, None], y).predict(KEY, x_new[:, None])
    np.testing.assert_allclose(expected.cdf(predicted.interval(0.9)), [[0.05] * 2, [0.95] * 2], atol=0.014)
    np.testing.assert_allclose(
        predicted.log_density(expected.mean()), expected.logpdf(expected.mean()), atol=0.08
    )


def test_column_names_indices_slices_and_masks_are_equivalent():
    expected = bj.selection.linear(KEY, X, Y, **GROUPED).inclusion_probability
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    for design, settings in [
        (frame, {"forced": "h", "groups": {0: list("bef"), 1: slice(3, 7, 3)}}),
        (X.tolist(), {"forced": np.arange(8) == 7, "groups": list("pqrsqqst")}),
    ]:
        np.testing.assert_allclose(
            bj.selection.linear(KEY, design, Y[:, None], **settings).inclusion_probability,
            expected,
            equal_nan=False,
        )


def test_rank_deficient_group_is_equivalent_to_its_basis():
    dummies = np.eye(3, dtype=int)[np.arange(30) % 3]
    full, reduced = (
        bj.selection.linear(KEY, np.c_[X[:, :4], coding], Y, groups={0: slice(4, None)})
        for coding in (dummies, dummies[:, 1:])
    )
    np.testing.assert_allclose(full.inclusion_probability[:6], reduced.inclusion_probability, equal_nan=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_prior": "unifrom"}, "model_prior must be"),
        ({"model_prior": -0.2}, r"must lie in \(0, 1\)"),
        ({"g": 0}, "g must be positive"),
        ({"forced": ["age"]}, r"forced names \['age'\]"),
        ({"forced": range(8)}, "nothing to select"),
        ({"groups": {0: [0, 1], 1: [1]}}, "column 1 in two groups"),
        ({"X": np.c_[X, np.ones(30)]}, "column 8 of X is constant"),
        ({"y": np.ones(30)}, "y is constant"),
        ({"X": np.tile(X, 4), "method": "enumeration"}, "at most 28"),
        ({"key": 0}, "key must be"),
    ],
)
def test_invalid_argument_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        bj.selection.linear(**{"key": KEY, "X": X, "y": Y, **settings})


def test_raw_polynomials_are_enumerated_exactly():
    x = np.linspace(1, 2, 30)
    powers, y = np.vander(x, 9, increasing=True)[:, 1:], np.sin(12 * x) + 0.01 * Y
    orthogonal = np.polynomial.legendre.legvander(2 * x - 3, 8)[:, 1:]
    # The full model and the empty one do not depend on the basis.
    posteriors = [bj.selection.linear(KEY, design, y).probability for design in (powers, orthogonal)]
    actual, expected = (np.log(posterior[tuple(range(8))] / posterior[()]) for posterior in posteriors)
    assert actual == pytest.approx(expected, abs=1e-4)
