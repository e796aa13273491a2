"""Default priors are exchangeable over levels and classes; explicit priors are on the named coefficients."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.numerics.precision import full_precision
from bayesjax.sun.conjugate_gaussian import solve_gaussian

KEY = jax.random.key(0)
RNG = np.random.default_rng(1)
ROW_COUNT = 48
FRAME = pd.DataFrame(
    {
        "a": RNG.choice(list("pqrs"), ROW_COUNT, p=[0.4, 0.3, 0.2, 0.1]),
        "b": RNG.choice(list("uvw"), ROW_COUNT),
        "flag": RNG.random(ROW_COUNT) < 0.3,
        "x": RNG.normal(50, 4, ROW_COUNT),
        "z": RNG.normal(size=ROW_COUNT),
    }
)
FRAME.loc[(FRAME.a == "p") & (FRAME.b == "u"), "b"] = "v"  # The reference cell is empty.
FRAME["y"] = 20 + (FRAME.a == "p") * (1 + FRAME.x / 4 - 12) + (FRAME.b == "v") + RNG.normal(size=ROW_COUNT)
FRAME["label"] = pd.cut(FRAME.y, 3, labels=["low", "mid", "top"]).astype(str)
RELABELED = FRAME.assign(
    a=FRAME.a.map(dict(zip("pqrs", "dbac", strict=True))),
    b=pd.Categorical(FRAME.b, ["unused", "w", "u", "v"], ordered=True),
    flag=~FRAME.flag,
    label=pd.Categorical(FRAME.label, ["top", "low", "mid"]),
).sample(frac=1, random_state=0)


def compute_log_z(formula, frame=FRAME, **options):
    """Call the solver directly, since `evidence` compiles for each number of columns."""
    model = bj.regression(formula, frame, **options)
    with full_precision(float64=True):
        result, _ = solve_gaussian(KEY, model.structure.conjugacy.describe(model.data), 1)
    assert result.status == bj.Status.OK and result.stderr < 1e-8
    return float(result.log_z)


def compute_normal_log_z(columns, sd, mean):
    """The evidence with sigma = 1 and independent normal coefficients."""
    return stats.multivariate_normal.logpdf(
        FRAME.y - mean, cov=(columns * sd**2) @ columns.T + np.eye(ROW_COUNT)
    )


@pytest.mark.parametrize(
    "terms",
    [
        "a + b + x",
        "a * b",
        "a:b",
        "a / b",
        "a * x",
        "a:x",
        "a + a:x",
        "a:x + b:x",
        "a * b * x",
        "a * x * z",
        "a * poly(x, 2)",
        "a * bs(x, df=4, include_intercept=True)",
        "flag * x",
        "flag * a",
        "0 + a + b",
        "0 + x + a:b",
        "0 + a:x + b:x",
        "a * C(b, spans_intercept=False)",
    ],
)
def test_log_z_is_invariant_to_level_names_level_order_and_row_order(terms):
    assert compute_log_z(f"y ~ {terms}", RELABELED) == pytest.approx(compute_log_z(f"y ~ {terms}"), abs=1e-7)


@pytest.mark.parametrize(
    "spellings",
    [
        ["a", "0 + a", "C(a, contr.sum)", "C(a, contr.helmert)", "C(a, contr.poly)", "C(a, Treatment('r'))"],
        ["a * b", "b * a", "a:b", "0 + b:a", "a / b"],
        ["a * x", "a + a:x", "0 + a + a:x", "a * I(1.8 * x + 32)", "a + x + 2:a:x"],
        ["flag * x", "C(flag) * x", "I(3 - 7 * flag) * x"],
    ],
)
def test_log_z_is_invariant_to_contrasts_and_spelling(spellings):
    first, *others = (compute_log_z(f"y ~ {terms}") for terms in spellings)
    assert others == pytest.approx([first] * len(others), abs=1e-7)


def test_interaction_priors_match_independent_cell_effects():
    a, b = (pd.get_dummies(FRAME[name]).to_numpy(float) for name in "ab")
    a, b, x = a - 1 / 4, b - 1 / 3, stats.zscore(FRAME.x.to_numpy())[:, None]
    cells = (a[:, :, None] * b[:, None]).reshape(ROW_COUNT, -1)
    effects = np.hstack([np.sqrt(2) * a, np.sqrt(2) * b, cells, x, np.sqrt(2) * a * x])
    columns = np.column_stack([np.full(ROW_COUNT, 2.5), 0.5 * (effects - effects.mean(0))])
    expected = compute_normal_log_z(columns, FRAME.y.std(ddof=0), FRAME.y.mean())
    actual = compute_log_z("y ~ a * b + a * x", prior={"sigma": 1.0}, prior_scale=0.5)
    assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("intercept", ["1", "0"])
def test_explicit_priors_are_independent_on_the_named_coefficients(intercept):
    formula, prior = f"y ~ {intercept} + a * x", {"a": (1, 3), "x": (0.2, 0.5), "a:x": (0, 0.1), "sigma": 1.0}
    model = bj.regression(formula, FRAME, prior=prior | ({"Intercept": (20, 5)} if intercept == "1" else {}))
    columns = model.design(FRAME).to_numpy(copy=True)
    mean, sd = np.array([(1, 3)] * 4 + [(0.2, 0.5)] + [(0, 0.1)] * 3).T
    if intercept == "1":
        columns[:, 1:] -= columns[:, 1:].mean(0)
        mean[0], sd[0] = 20, 5
    assert bj.evidence(KEY, model).log_z == pytest.approx(compute_normal_log_z(columns, sd, columns @ mean))


def test_printed_marginals_give_every_difference_of_levels_the_same_sd():
    lines = repr(bj.regression("flag ~ a + x", FRAME, "probit")).splitlines()
    assert [line.split(None, 1) for line in lines[2:6]] == [
        ["Intercept", "Normal(0, 2.5)"],
        *([f"a[T.{level}]", "Normal(0, 2)"] for level in "qrs"),
    ]


def test_multinomial_prior_is_that_of_independent_class_utilities():
    model = bj.regression("label ~ b + z", FRAME, "multinomial_probit", prior={"z": (0.5, 3)})
    exchangeable, X = (np.eye(2) + 1) / 2, model.data["X"]
    cov = np.zeros((2, 4, 2, 4))
    cov[:, 0, :, 0], cov[:, 3, :, 3] = 2.5**2 * exchangeable, 9 * np.eye(2)
    cov[:, 1:3, :, 1:3] = 4 * np.einsum("ik,jl->ijkl", exchangeable, exchangeable)
    expected = stats.multivariate_normal(np.tile([0, 0, 0, 0.5], 2), cov.reshape(8, 8))
    with full_precision(float64=True):
        draws = jax.jit(jax.vmap(model.sample_prior, (0, None)))(jax.random.split(KEY, 4000), model.data)
        beta = np.array(draws["beta"])
        actual = jax.jit(model.log_prior)({"beta": beta[0]}, model.data)
    beta[..., 0] = beta @ X.mean(0)
    assert actual == pytest.approx(expected.logpdf(beta[0].ravel()))
    whitened = (beta.reshape(-1, 8) - expected.mean) @ np.linalg.inv(np.linalg.cholesky(expected.cov)).T
    np.testing.assert_allclose(whitened.T @ whitened / 4000, np.eye(8), atol=4.5 * np.sqrt(2 / 4000))


def test_gaussian_selection_is_invariant_and_predicts_with_treatment_coefficients():
    first, second = (bj.regression("y ~ a * b + a * x", frame).select(KEY) for frame in (FRAME, RELABELED))
    assert first.reliable and second.reliable
    np.testing.assert_allclose(
        first.inclusion_probability, second.inclusion_probability, atol=1e-9, equal_nan=False
    )
    fits = [
        selection.to_columns(frame.sort_index()).iloc[:, 1:] @ selection.coefficient_mean
        for selection, frame in ((first, FRAME), (second, RELABELED))
    ]
    np.testing.assert_allclose(fits[0] - fits[0].mean(), fits[1] - fits[1].mean(), atol=1e-8)
    draws = first.sample(KEY, 4000)
    X = first.to_columns(FRAME).to_numpy()[:, 1:]
    fitted = draws["intercept"][0][:, None] + draws["beta"][0] @ X.T
    expected = fits[0] - fits[0].mean() + FRAME.y.mean()
    assert (np.abs(fitted.mean(0) - expected) < 4.5 * fitted.std(0) / np.sqrt(4000)).all()


def test_gaussian_selection_counts_the_rank_of_an_interaction_with_an_empty_cell():
    def compute_log_bayes_factor(groups):
        rank = FRAME.groupby(groups).ngroups - 1
        columns = pd.get_dummies(FRAME.groupby(groups).ngroup())
        unexplained = np.linalg.lstsq(columns.astype(float), FRAME.y)[1][0] / FRAME.y.var(ddof=0) / ROW_COUNT
        return (
            (ROW_COUNT - 1 - rank) * np.log1p(ROW_COUNT) - (ROW_COUNT - 1) * np.log1p(ROW_COUNT * unexplained)
        ) / 2

    selection = bj.regression("y ~ a / b", FRAME).select(KEY, forced="a", model_prior="uniform")
    expected = special.expit(compute_log_bayes_factor(["a", "b"]) - compute_log_bayes_factor(["a"]))
    assert selection.inclusion_probability[-1] == pytest.approx(expected, rel=1e-8)
