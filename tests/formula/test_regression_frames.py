"""Formulas on frames of any dtype, their terms on new rows, and their results."""

import datetime
import pickle
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax.numerics.precision import full_precision

KEY = jax.random.key(0)
RNG = np.random.default_rng(2)
FRAME = pd.DataFrame(
    {
        "x": RNG.uniform(1, 9, 60).round(3),
        "z": RNG.normal(size=60),
        "k": np.resize([1, 2, 3], 60),
        "g": RNG.choice(["01", "02", "03"], 60),
        "flag": RNG.random(60) < 0.5,
        "date": pd.date_range("2020-01-01", periods=60, freq="17D"),
    },
    index=np.arange(60) * 2 + 100,
)
FRAME["y"] = FRAME.x + (FRAME.k == 3) + RNG.normal(size=60)
NEW = pd.DataFrame({"x": [0.5, 20.0, 4.0], "z": [1.0, 2, 3], "k": [3, 3, 1], "g": ["03", "02", "03"]})
CONTEXT = {
    "pd": pd,
    "zscore": lambda values: (values - np.mean(values)) / np.std(values),
    "rank": stats.rankdata,
    "winsorize": lambda values: values.clip(upper=values.mean() + 2.5 * values.std()),
    "scores": {"01": 1.0, "02": 4.0, "03": 9.0},
}


def build_matrix(formula, frame=FRAME, **options):
    return bj.regression(formula, frame, **options).data["X"]


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame.convert_dtypes,
        lambda frame: frame.astype(object),
        lambda frame: frame.assign(x=[Decimal(str(x)) for x in frame.x], k=frame.k.astype("uint8")),
        lambda frame: frame.assign(g=pd.Categorical(frame.g, ["00", "01", "02", "03", "04"], ordered=True)),
        lambda frame: {name: frame[name].sample(frac=1) if name != "x" else frame.x for name in frame},
        lambda frame: pl.DataFrame(frame.to_dict("list")),
        lambda frame: pl.DataFrame(frame.to_dict("list")).cast({"g": pl.Categorical, "k": pl.Int8}).lazy(),
    ],
    ids=["nullable", "object", "decimal", "unused_levels", "shuffled_series", "polars", "polars_lazy"],
)
def test_model_is_invariant_to_frame_type_and_dtypes(convert):
    frame, formula = FRAME.drop(columns="date"), "y ~ log(x) * g + C(k) + flag + I(k ** 8)"
    expected, actual = bj.regression(formula, frame), bj.regression(formula, convert(frame))
    assert repr(actual) == repr(expected)
    np.testing.assert_array_equal(actual.data["y"], expected.data["y"])
    np.testing.assert_allclose(actual.data["X"], expected.data["X"])
    for model in expected, actual:
        np.testing.assert_allclose(model.design(convert(frame[5:9])), expected.data["X"][5:9])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(big ** 2)", (FRAME.k * 4e9) ** 2),
        ("big:huge", FRAME.k * 4e9 * 2.0**60),
        ("log(np.square(big))", 2 * np.log(FRAME.k * 4e9)),
        ("I(k ** -1)", 1 / FRAME.k),
        ("I(huge % 2)", FRAME.k % 2),
        ("I(k.astype(str) == '2')", FRAME.k == 2),
        ("I(flag + (k > 1))", FRAME.flag * 1 + (FRAME.k > 1)),
        ("I(date.dt.year)", FRAME.date.dt.year),
        ("log(\u00b5g)", np.log(FRAME.x)),
        ("log(Sepal.Length)", np.log(FRAME.x)),
        ("log(`dose (mg)`)", np.log(FRAME.x)),
        ("exp(exp)", np.exp(FRAME.x)),
    ],
)
def test_terms_have_their_arithmetic_meaning(term, expected):
    frame = FRAME.assign(big=FRAME.k * 4 * 10**9, huge=FRAME.k + 2**60)
    frame = frame.assign(**dict.fromkeys(["\u00b5g", "Sepal.Length", "dose (mg)", "exp"], FRAME.x))
    model = bj.regression(f"y ~ {term}", frame)
    np.testing.assert_allclose(model.data["X"][:, 1], expected)
    np.testing.assert_allclose(model.design(frame[:4]).iloc[:, 1], expected[:4])


@pytest.mark.parametrize(
    "response", ["y - x", "y - 1", "y / x", "100 * y", "y ** 2", "-y", "log(x) - log(k)", "(y - x) / k"]
)
def test_arithmetic_response_is_evaluated(response):
    expected = eval(response, {"log": np.log}, dict(FRAME.items()))
    np.testing.assert_allclose(bj.regression(f"{response} ~ z", FRAME).data["y"], expected)


def test_dot_excludes_every_column_of_an_arithmetic_response():
    assert bj.regression("y - x ~ .", FRAME[["x", "y", "z"]]).learned.columns == ("Intercept", "z")


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x - x.mean())", NEW.x - FRAME.x.mean()),
        ("I((x - np.median(x)) ** 2 / np.std(z))", (NEW.x - FRAME.x.median()) ** 2 / np.std(FRAME.z)),
        ("I(x > x.quantile(0.3))", NEW.x > FRAME.x.quantile(0.3)),
        ("center(x / x.max())", (NEW.x - FRAME.x.mean()) / FRAME.x.max()),
        ("I(x / len(x))", NEW.x / 60),
        ("np.maximum(x, np.ones(len(x)))", NEW.x.clip(1)),
        ("I(g.map(y.groupby(g).mean()))", NEW.g.map(FRAME.y.groupby(FRAME.g).mean())),
        ("I(x - x.groupby(g).transform('mean'))", NEW.x - NEW.g.map(FRAME.x.groupby(FRAME.g).mean())),
        ("I(g.map(scores))", [9, 4, 9]),
        ("zscore(x)", (NEW.x - FRAME.x.mean()) / np.std(FRAME.x)),
        ("C(k)", NEW.k == 3),
        ("pd.cut(x, [0, x.median(), 99])", NEW.x > FRAME.x.median()),
    ],
)
def test_new_rows_use_the_training_statistics(term, expected):
    model = bj.regression(f"y ~ {term}", FRAME, context=CONTEXT)
    np.testing.assert_allclose(model.design(NEW).iloc[:, -1], expected)
    np.testing.assert_allclose(model.design(NEW[1:2]).iloc[:, -1], expected[1:2])


@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "rank(x)",
        "I(x.round().rank(method='dense'))",
        "x.cumsum()",
        "pd.qcut(x, 3)",
        "I(zscore(x) ** 2)",
        "I(zscore(x) > 0)",
        "winsorize(x)",
        "I(x.groupby(g).transform('rank'))",
    ],
)
def test_terms_without_a_value_for_new_rows_raise(term):
    model = bj.regression(f"y ~ {term}", FRAME, context=CONTEXT)
    np.testing.assert_array_equal(model.design(FRAME), model.data["X"])
    with pytest.raises(ValueError, match=r"center\(\), scale\(\)"):
        model.design(NEW)


def test_new_columns_are_converted_to_the_training_dtype():
    model = bj.regression("y ~ k + x", FRAME.assign(k=pd.Categorical(FRAME.k, [0, 1, 2, 3])))
    expected = [[1, 0, 0, 5], [1, 0, 1, 6]]
    for k in [1, 3], [1.0, 3.0], pd.Categorical([1, 3], [3, 1]):
        np.testing.assert_array_equal(model.design({"k": k, "x": pd.Categorical([5, 6])}), expected)
    for new, message in (
        ({"k": [0], "x": [1]}, "'k' has the levels"),
        ({"k": [1], "x": ["5"]}, "'x' must hold"),
    ):
        with pytest.raises(ValueError, match=message):
            model.design(new)


def test_context_vectors_are_aligned_copied_and_required_for_new_rows():
    weights, frame = FRAME.z.sample(frac=1, random_state=0), FRAME.drop(columns="z")
    model = bj.regression("y ~ x + I(w * c)", frame, context={"w": weights, "c": (factor := np.array(2.0))})
    shuffled = {"other": FRAME.sample(frac=1, random_state=0)}
    np.testing.assert_array_equal(build_matrix("y ~ I(other['z'])", context=shuffled)[:, 1], FRAME.z)
    weights[:], factor[...] = 0, 0
    np.testing.assert_array_equal(model.design(frame).iloc[:, 2], 2 * FRAME.z)
    assert model.design({"x": [1], "w": [3]}).iloc[0, 2] == 6
    with pytest.raises(ValueError, match="no column 'w'"):
        model.design(frame.assign(x=frame.x + 1))
    with pytest.raises(ValueError, match=r"context\['w'\] and frame have different labels"):
        bj.regression("y ~ w", frame, context={"w": weights.reset_index(drop=True)})


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (FRAME.x.astype(str), "numbers or dates as text"),
        (FRAME.x.astype(str).str.replace(".", ","), "numbers or dates as text"),
        ((FRAME.k / 2).astype(str), "numbers or dates as text"),
        (np.resize(np.arange(20, 40), 60).astype(str), "numbers or dates as text"),
        (FRAME.date.astype(str), "numbers or dates as text"),
        (FRAME.k.astype(str).mask(FRAME.index == 100, "?"), "missing-value marker '\\?'"),
        (FRAME.x.astype(object).mask(FRAME.index == 100, "n.d."), "mixes text such as 'n.d.'"),
        (FRAME.x.astype(str) + " kg", "distinct labels in 60 rows"),
        (FRAME.date, "dates or durations"),
        (FRAME.date.dt.date, "dates or durations"),
        (FRAME.date.dt.to_period("M"), "dates or durations"),
        ([datetime.timedelta(int(k)) for k in FRAME.k], "dates or durations"),
    ],
)
def test_ambiguous_predictors_raise_unless_declared_categorical(column, message):
    frame = FRAME.assign(dose=column)
    with pytest.raises(ValueError, match=f"column 'dose' .*{message}"):
        bj.regression("y ~ dose", frame)
    assert build_matrix("y ~ C(dose)", frame).shape[1] == frame.dose.nunique()


@pytest.mark.parametrize("levels", [["1", "2", "10"], ["0", "1", "2", "3+"], ["18-24", "25-34", "35-49"]])
def test_few_numeric_labels_are_levels(levels):
    assert build_matrix("y ~ dose", FRAME.assign(dose=np.resize(levels, 60))).shape[1] == len(levels)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + x ~ z", "one response"),
        ("y:x ~ z", "one response"),
        ("y^2 ~ z", "one response"),
        (". ~ z", "one response"),
        ("y ~ I(2 ** (k * 10 ** 12))", "is inf in row 0"),
        ("y ~ sqrt(x)", "unknown name 'sqrt'"),
        ("y ~ x + x**2", r"write I\(x \*\* 2\)"),
        ("y ~ I(k^2)", "exclusive or"),
        ("y ~ Intercept", "two coefficients 'Intercept'"),
        ("y ~ pd.cut(x, [2, 5, 9])", "missing values"),
        ("y ~ log(g)", r"'log\(g\)' cannot be evaluated on the columns \{'g'"),
        ("y ~ C(g, levels=['01', '02'])", "'03'"),
        ("I(2 * x + 1) ~ x", r"response 'I\(2 \* x \+ 1\)' is an exact linear function"),
        ("I(0 * x + 0.1) ~ x", r"response 'I\(0 \* x \+ 0\.1\)' is constant"),
    ],
)
def test_errors_name_their_cause(formula, message):
    with pytest.raises(ValueError, match=message):
        bj.evidence(KEY, bj.regression(formula, FRAME.assign(Intercept=FRAME.x), context=CONTEXT))


def test_class_labels_add_no_empty_class():
    frame = FRAME.assign(two=FRAME.flag + 1, unused=pd.Categorical(FRAME.k, range(6)))
    for response in "k", "unused", "C(k, levels=[0, 1, 2, 3])":
        model = bj.regression(f"{response} ~ x", frame, "multinomial_probit")
        assert model.levels == (1, 2, 3) and model.dim == 4
        np.testing.assert_array_equal(model.data["y"], FRAME.k - 1)
    model = bj.regression("two ~ x", frame, "logit")
    assert model.levels == (1, 2)
    np.testing.assert_array_equal(model.data["y"], FRAME.flag)


@pytest.mark.parametrize("store", [lambda y: y.round(6), lambda y: y.astype("float32")])
def test_tobit_censors_values_rounded_from_the_limit(store):
    lower = np.log(50.0)
    model = bj.regression("y ~ x", FRAME.assign(y=store(FRAME.y.clip(lower))), "tobit", lower=lower)
    np.testing.assert_array_equal(model.data["y"] == lower, lower > FRAME.y)
    assert model.observations.discrete_count == np.sum(lower > FRAME.y) > 0
    with full_precision(float64=True):
        distribution = model.outcome(FRAME[:1])({"beta": np.array([3.0, 0.0]), "sigma": 2.0})
        stored = np.float64(store(np.array([lower])))
        assert distribution.support(stored)
        assert distribution.log_prob(stored) == pytest.approx(stats.norm.logcdf(lower, 3, 2))


def test_models_declare_their_observations_and_normalization():
    models = {family: bj.regression("flag ~ x", FRAME, family) for family in ("gaussian", "probit")}
    for model, discrete_count in zip(models.values(), (0, 60), strict=True):
        for derived in model, model.tempered(0.5), model.with_data(model.data):
            assert derived.prior_is_normalized and derived.observations.discrete_count == discrete_count


def test_predict_rejects_the_result_of_another_model():
    model = bj.regression("y ~ x", FRAME)
    others = [
        bj.regression("y ~ z", FRAME),
        bj.regression("z ~ x", FRAME),
        bj.regression("y ~ x", FRAME[1:]),
        bj.regression("y ~ x", FRAME.assign(x=FRAME.x * 1000)),
        bj.regression("y ~ x", FRAME, prior_scale=0.01),
    ]
    results = [bj.evidence(KEY, other) for other in others]
    for result in *results, results[0].draws:
        with pytest.raises(ValueError, match="belongs to another model than 'y ~ x'"):
            model.predict(KEY, NEW, result)
    table = bj.compare({"x": bj.evidence(KEY, model), "z": results[0]})
    with pytest.raises(ValueError, match="the result for 'x' belongs to another model"):
        bj.predictive(KEY, table, {"x": others[0], "z": model}, NEW)


def test_models_and_results_round_trip_through_pickle():
    model = bj.regression("y ~ zscore(x) * C(g, contr.sum) + I(z - z.mean())", FRAME, context=CONTEXT)
    result, new = bj.evidence(KEY, model), NEW.set_axis(list("abc"))
    prediction, selection = model.predict(KEY, new, result), model.select(KEY)
    restored = pickle.loads(pickle.dumps((model, result, prediction, selection)))
    assert repr(restored) == repr((model, result, prediction, selection))
    assert result.reliable and np.isfinite(prediction.draws).all()
    restored_result = bj.evidence(KEY, restored[0])
    assert restored_result.method == "conjugate" and restored_result.log_z == result.log_z
    np.testing.assert_array_equal(restored[0].predict(KEY, new, restored[1]).draws, prediction.draws)
    np.testing.assert_array_equal(restored[3].to_columns(new), selection.to_columns(new))
    y = pd.Series([1.0, 20.0, 5.0], new.index)
    np.testing.assert_array_equal(restored[2].log_density(y[::-1]), prediction.log_density(y.to_numpy()))
