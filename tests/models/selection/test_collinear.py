import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.models.selection import dependent_sets
from bayesjax.models.selection.g_prior import normalize_columns

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
NOISE, HIDDEN = GENERATOR.normal(size=(40, 8)), GENERATOR.normal(size=40)
RESPONSE = 0.8 * HIDDEN + 0.5 * NOISE[:, 7] + GENERATOR.normal(size=40)
START = 1.7e9 + 1e7 * NOISE[:, 0]
GROUPS = {"groups": {"pair": [3, 4]}, "forced": [6]}


def replace_columns(*columns):
    return np.column_stack([*columns, NOISE[:, len(columns) :]])


DESIGNS = {
    "start and end": replace_columns(START, START + 0.01 * HIDDEN),
    "start, end and duration": replace_columns(START, START + 30 * HIDDEN, 30 * HIDDEN),
    "sum of a group and a forced column": replace_columns(NOISE[:, [1, 3, 4, 6]].sum(1) + 1e-8 * HIDDEN),
    "extreme scales": replace_columns(1e200 * NOISE[:, 0], 1e-200 * (NOISE[:, 0] + 1e-6 * HIDDEN)),
    "raw polynomials": np.vander(1.5 + HIDDEN / 4, 9, increasing=True)[:, 1:],
}


# The other designs are in benchmarks/checks.
@pytest.mark.parametrize("name", ["start, end and duration"])
def test_sampler_agrees_with_enumeration(name):
    expected = bj.selection.linear(KEY, DESIGNS[name], RESPONSE, **GROUPS).inclusion_probability
    result = bj.selection.linear(KEY, DESIGNS[name], RESPONSE, method="tempered_gibbs", tol=0.01, **GROUPS)
    assert result.status is bj.Status.OK
    assert np.all(np.abs(result.inclusion_probability - expected) < 4.5 * result.stderr + 1e-5)


def test_enumeration_resolves_a_small_difference_and_excludes_its_rounding_error():
    start, end, duration = START, START + 1e-3 * HIDDEN, 1e-3 * HIDDEN
    nearly_collinear, orthogonal, first_order, second_order = (
        bj.selection.linear(KEY, np.column_stack(columns), RESPONSE).probability
        for columns in [(start, end), (start, end - start), (start, end, duration), (duration, start, end)]
    )
    assert nearly_collinear[0, 1] / nearly_collinear[()] == pytest.approx(
        orthogonal[0, 1] / orthogonal[()], rel=1e-3
    )
    assert sum(first_order.values()) == pytest.approx(1) == sum(second_order.values())
    assert first_order.get((0, 1, 2), 0) == second_order.get((0, 1, 2), 0) == 0


@pytest.mark.parametrize(
    ("shape", "max_compared_columns", "expected"),
    [
        ((100, 60), 1000, [{0, 1}, {2, 3, 4}]),
        ((100, 300), 1000, [{0, 1}, {2, 3, 4}]),
        ((100, 300), 0, [{0, 1}]),
    ],
)
def test_search_finds_near_dependences_and_omits_exact_ones(
    shape, max_compared_columns, expected, monkeypatch
):
    monkeypatch.setattr(dependent_sets, "_MAX_COMPARED_COLUMNS", max_compared_columns)
    X = np.random.default_rng(1).normal(size=shape)
    X[:, 1], X[:, 4], X[:, 6] = 1e-8 * X[:, 1] - X[:, 0], X[:, 2] + X[:, 3] + 0.01 * X[:, 4], X[:, 5]
    sets = dependent_sets.find_dependent_sets(normalize_columns(X)[0].T, np.full(shape[1], 1e-13), None)
    assert sorted((set(columns) for columns, _ in sets), key=min) == expected


def test_logit_agrees_with_importance_sampling_of_every_model():
    X = np.column_stack([NOISE[:, :2], NOISE[:, :2].sum(1) + 0.05 * HIDDEN])
    y, prior_sd, generator = 2 * HIDDEN + RESPONSE - 2 * NOISE[:, 5] > 0, 30.0, np.random.default_rng(1)
    models, log_evidences = np.array(list(itertools.product([False, True], repeat=3))), []
    for model in models:
        design = np.column_stack([np.ones(40), X[:, model]]) * (2 * y - 1)[:, None]
        mean, scale = np.zeros(design.shape[1]), 30 * np.linalg.inv(design.T @ design)
        for _ in range(4):
            proposal = stats.multivariate_t(mean, scale, df=5, seed=generator)
            beta = proposal.rvs(20_000).reshape(20_000, -1)
            log_weights = special.log_expit(beta @ design.T).sum(1) - proposal.logpdf(beta)
            log_weights += stats.norm.logpdf(beta, 0, prior_sd).sum(1)
            weights = special.softmax(log_weights)
            mean, scale = weights @ beta, np.cov(beta.T, aweights=weights)
        log_evidences.append(special.logsumexp(log_weights))
    expected = special.softmax(log_evidences) @ models
    result = bj.selection.logit(KEY, X, y, "uniform", prior_sd=prior_sd, standardize=False, tol=0.02)
    assert result.status is bj.Status.OK
    assert np.all(np.abs(result.inclusion_probability - expected) < 4 * np.hypot(result.stderr, 0.002))


def test_logit_raises_for_ill_conditioned_columns():
    with pytest.raises(ValueError, match=r"columns \[0, 1\] of X are too nearly collinear"):
        bj.selection.logit(KEY, DESIGNS["start and end"], RESPONSE > 0, standardize=False)
