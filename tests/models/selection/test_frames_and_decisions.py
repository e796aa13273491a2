import functools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayesjax as bj
from bayesjax.models.selection import binary, candidates
from bayesjax.models.sizes import compute_log_prior

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(30, 4)), columns=list("abcd"))
Y = 3 * X["a"] + 0.4 * X["b"] + RNG.normal(size=30)


def test_rows_groups_and_forced_mask_are_aligned():
    expected = bj.selection.linear(KEY, X.values, Y.values, groups=[0, 1, 1, 2], forced=[3])
    groups = pd.Series({"d": "z", "c": "y", "b": "y", "a": "x"})
    for forced in groups == "z", (groups == "z").to_dict():
        actual = bj.selection.linear(KEY, X.astype("Float64"), Y[::-1], groups=groups, forced=forced)
        np.testing.assert_allclose(
            actual.inclusion_probability, expected.inclusion_probability, equal_nan=False
        )


def test_predict_selects_columns_by_label():
    numbered = X.set_axis(range(4), axis=1)
    expected = bj.selection.linear(KEY, X.values, Y).predict(KEY, X.values).mean
    for training, test_frame in (
        (numbered, numbered.iloc[:, ::-1]),
        (X, pl.DataFrame(X.iloc[:, ::-1].to_dict("list"))),
    ):
        np.testing.assert_allclose(
            bj.selection.linear(KEY, training, Y).predict(KEY, test_frame).mean, expected, equal_nan=False
        )


def test_decide_counts_models_that_are_not_listed(method="enumeration"):
    rng = np.random.default_rng(1)
    design = rng.normal(size=(40, 18))
    y = design[:, :4].sum(1) / 4 + rng.normal(size=40)
    result = bj.selection.linear(KEY, design, y, g=4, model_prior="uniform", method=method, tol=0.02)
    costs = np.linspace(0.5, 2, 18).tolist()

    to_bits = functools.cache(lambda columns: sum(1 << column for column in columns))
    sum_costs = functools.cache(lambda bits: sum(cost for j, cost in enumerate(costs) if bits >> j & 1))

    def compute_loss(choice, model):
        choice, model = to_bits(choice), to_bits(model)
        return (choice & ~model).bit_count() + sum_costs(model & ~choice)

    # The loss is a sum over columns, so each is decided by its own inclusion probability.
    inclusion = result.inclusion_probability
    decision = bj.decide(result, compute_loss)
    assert decision.choice == tuple(np.flatnonzero(1 - inclusion < costs * inclusion))
    expected = np.minimum(1 - inclusion, costs * inclusion).sum()
    assert decision.expected_loss[decision.choice] == pytest.approx(expected)
    if method == "enumeration":
        with pytest.raises(ValueError, match="at most 65,536 models"):
            bj.decide(result, [[0.0]])


def test_priors_of_coefficients_and_sizes_are_aligned():
    parsed = candidates.parse_candidates(X, X.to_numpy(), None, None)
    prior_sd = pd.Series({"d": 5, "const": 1, "b": 3, "a": 2, "c": 4})
    assert binary._read_prior_parameter(prior_sd, "prior_sd", parsed).tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(
        np.exp(compute_log_prior(pd.Series({2: 3, 1: 1}), np.zeros(2), 1)), [0.25, 0.75]
    )
