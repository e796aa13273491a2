"""Families, responses, predictions and input checks of `regression`."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.numerics.precision import full_precision

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(2000, 10, 60), "noise": RNG.normal(size=60), "g": list("abc") * 20})
FRAME["y"] = (FRAME.x - 2000) / 10 + 2 * (FRAME.g == "b") + RNG.normal(size=60)
FRAME = FRAME.assign(
    high=FRAME.y > 0.5,
    word=np.where(FRAME.y > 0.5, "yes", "no"),
    count=RNG.poisson(np.exp(FRAME.y / 3)),
    cut=FRAME.y.clip(0, 2),
    band=pd.cut(FRAME.y, [-9, 0, 1.5, 9], labels=["low", "mid", "top"]),
    time=RNG.uniform(1, 2, 60),
)


def test_compare_requires_the_same_observations():
    complete = bj.evidence(KEY, bj.regression("y ~ x", FRAME))
    for formula, frame in ("y ~ x", FRAME[1:]), ("exp(y) ~ x", FRAME):
        with pytest.raises(ValueError, match="different observations"):
            bj.compare({"a": complete, "b": bj.evidence(KEY, bj.regression(formula, frame))})
    shuffled = bj.evidence(KEY, bj.regression("y ~ x", FRAME[::-1]))
    assert bj.compare({"a": complete, "b": shuffled}).probability["a"] == pytest.approx(0.5)


def test_column_names_may_contain_dots():
    frame = FRAME.rename(columns={"x": "Year.Built", "y": "Sale.Price"})
    model = bj.regression("Sale.Price ~ Year.Built", frame)
    np.testing.assert_array_equal(model.design(frame)["Year.Built"], FRAME.x)
    with pytest.raises(ValueError, match=r"no column 'Year\.Built'"):
        model.design({"Year": [1]})
    with pytest.raises(ValueError, match=r"'Year\.Built' has 1 missing"):
        bj.regression("Sale.Price ~ Year.Built", frame.assign(**{"Year.Built": FRAME.x.shift()}))


def test_log_z_is_equivariant_to_units():
    rescaled = FRAME.assign(x=FRAME.x * 1e6 + 1e12, y=FRAME.y * 1e-8)
    first, second = (bj.evidence(KEY, bj.regression("y ~ x + g", frame)).log_z for frame in (FRAME, rescaled))
    assert second == pytest.approx(first + 60 * np.log(1e8), abs=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "log_likelihood"),
    [
        ("word ~ 1", {"family": "probit"}, lambda b: stats.norm.logcdf((2 * FRAME.high.values - 1) * b)),
        ("high ~ 1", {"family": "logit"}, lambda b: special.log_expit((2 * FRAME.high.values - 1) * b)),
        (
            "count ~ 1",
            {"family": "poisson", "exposure": "time"},
            lambda b: stats.poisson.logpmf(FRAME["count"].values, FRAME.time.values * np.exp(b)),
        ),
        (
            "cut ~ 1",
            {"family": "tobit", "upper": 2},
            lambda b: np.select(
                [FRAME.cut.values == 0, FRAME.cut.values == 2],
                [stats.norm.logcdf(0, b, 1.5), stats.norm.logsf(2, b, 1.5)],
                stats.norm.logpdf(FRAME.cut.values, b, 1.5),
            ),
        ),
    ],
    ids=["probit", "logit", "poisson", "tobit"],
)
def test_family_density_sampler_and_mean_agree_with_scipy(formula, options, log_likelihood):
    prior = {"Intercept": dist.Normal(0.5, 2.0)} | ({"sigma": 1.5} if options["family"] == "tobit" else {})
    model, params = bj.regression(formula, FRAME, prior=prior, **options), {"beta": np.array([0.3])}

    @jax.jit
    def evaluate(params):
        distribution = model.outcome(FRAME[:2])(params)
        draws = jax.vmap(distribution.sample)(jax.random.split(KEY, 4000))
        densities = model.log_likelihood(params, model.data), model.log_prior(params, model.data)
        return densities, draws, distribution.mean

    with full_precision(float64=True):
        densities, draws, mean = jax.device_get(evaluate(params))
    assert densities == pytest.approx((log_likelihood(0.3).sum(), stats.norm.logpdf(0.3, 0.5, 2)))
    assert (abs(draws.mean(0) - mean) < 4 * draws.std(0) / np.sqrt(4000)).all()


def test_binary_response_accepts_any_dtype():
    frames = [
        FRAME.assign(r=r)
        for r in (FRAME.high, FRAME.word, FRAME.high.astype("int8"), FRAME.high.astype("boolean"))
    ]
    frames += [FRAME.assign(r=pd.Categorical(FRAME.word, ["unused", "no", "yes"])), frames[1].to_dict("list")]
    for frame in frames:
        np.testing.assert_array_equal(bj.regression("r ~ x", frame, "logit").data["y"], FRAME.high)
    assert "probability that word is 'yes'" in repr(bj.regression("word ~ x", FRAME, "logit"))
    assert bj.regression("C(word) ~ x", FRAME, "logit").levels == ("no", "yes")
    assert bj.regression("y ~ I(k ** 2)", FRAME.assign(k=np.int8(100))).data["X"].max() == 10_000


def test_predictions_average_over_formulas_and_over_terms():
    models = {terms: bj.regression(f"y ~ {terms}", FRAME) for terms in ("x + g", "x + g + noise")}
    table = bj.compare({name: bj.evidence(KEY, model) for name, model in models.items()})
    new = pd.DataFrame({"x": [2010.0], "g": ["b"], "noise": [5.0]})
    means = {name: model.predict(KEY, new, table.results[name]).mean for name, model in models.items()}
    averaged = bj.predictive(KEY, table, models, new).mean
    assert averaged == pytest.approx(sum(table.probability[name] * means[name] for name in models))

    selection = models["x + g + noise"].select(KEY, forced="x")
    inclusion = selection.to_frame()["inclusion"]
    assert inclusion["g[T.b]"] == inclusion["g[T.c]"] > 0.99 and inclusion["noise"] < 0.5
    assert selection.predict(KEY, new).mean == pytest.approx(averaged, abs=0.3)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ gap", {}, "column 'gap' has 1 missing values, the first in row 4"),
        ("gap ~ x", {}, "column 'gap' has 1 missing"),
        ("y ~ scale(gap)", {}, "column 'gap' has 1 missing"),
        ("y ~ z", {}, "no column 'z'"),
        ("y ~ log(noise)", {}, r"'log\(noise\)' is nan in row"),
        ("y ~ x + (1 | g)", {}, "formula"),
        ("x + g", {}, "response ~ terms"),
        ("word ~ x", {}, "'word' holds categories"),
        ("band ~ x", {"family": "logit"}, "'band' must hold 0 and 1"),
        ("y ~ x", {"family": "poisson"}, "'y' must hold counts"),
        ("y ~ x", {"family": "tobit"}, "'y' ranges from"),
        ("y ~ x", {"family": "gamma"}, "family must be one of"),
        ("y ~ x", {"prior": {"z": (0, 1)}}, r"prior names \['z'\]"),
        ("y ~ x", {"prior": {"x": dist.Cauchy()}}, "must be normal"),
    ],
)
def test_invalid_input_raises_with_its_name(formula, options, message):
    with pytest.raises(ValueError, match=message):
        bj.regression(formula, FRAME.assign(gap=FRAME.x.mask(FRAME.index == 4)), **options)


@pytest.mark.parametrize("term", ["g", "C(g)", "x:g"])
def test_design_rejects_unknown_levels_and_missing_values(term):
    model = bj.regression(f"y ~ {term}", FRAME)
    with pytest.raises(ValueError, match=r"column 'g' has the levels \['d'\]"):
        model.design({"g": ["a", "d"], "x": [1, 2]})
    with pytest.raises(ValueError, match="column 'g' has 1 missing"):
        model.design({"g": ["a", None], "x": [1, 2]})
    with pytest.raises(ValueError, match="no column 'g'"):
        model.design({"x": [1]})
