import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import gamma, norm
from scipy import stats

import bayesjax as bj

KEY = jax.random.key(0)


def compute_log_prior(params, y):
    return norm.logpdf(params["theta"]).sum()


def compute_log_likelihood(params, y):
    return norm.logpdf(y, params["theta"]).sum()


def build_gaussian_model(y):
    return bj.Model({"theta": bj.real(len(y))}, compute_log_prior, compute_log_likelihood, y)


def compute_log_z(y):
    return stats.norm.logpdf(y, 0, np.sqrt(2)).sum()


def test_automatic_jumps_between_dimensions_match_closed_form():
    data = {
        "copy 2": np.ones(5),
        "copy 1": np.ones(5),
        "small": np.array([3.5]),
        "improbable": np.full(5, 30.0),
    }
    proposals = {"small": bj.variational.StudentT(np.full(1, 1.75), np.full(1, 0.7))}
    result = bj.reversible_jump(
        KEY,
        {name: build_gaussian_model(y) for name, y in data.items()},
        prior=[1, 1, 0.1, 1],
        proposals=proposals,
    )
    truth = np.exp([compute_log_z(y) for y in data.values()]) * [1, 1, 0.1, 1]
    assert result.status is bj.Status.OK and list(result.probability) == list(data) and result.switches > 1000
    for name, probability in zip(data, truth / truth.sum(), strict=True):
        assert abs(result.probability[name] - probability) <= 4 * result.stderr[name]
    factor = result.log_bayes_factor("improbable", "small")
    assert (
        abs(factor.value - compute_log_z(data["improbable"]) + compute_log_z(data["small"]))
        < 4 * factor.stderr
        < 0.02
    )
    assert result.draws["improbable"]["theta"].mean() == pytest.approx(15, abs=0.1)

    average = bj.expectation(KEY, result, lambda params: params["theta"][0])
    assert abs(average.value - truth @ [0.5, 0.5, 1.75, 15] / truth.sum()) < 4 * average.stderr < 0.15


def test_reversible_jump_under_jit_and_vmap_matches_closed_form():
    def compare_models(y):
        fit = bj.variational.StudentT(jnp.full(1, 0.5), jnp.ones(1))
        return bj.reversible_jump(
            KEY,
            {"b": build_gaussian_model(y[:1]), "a": build_gaussian_model(y[1:])},
            proposals={"a": fit, "b": fit},
        )

    data = np.array([[0.0, 1.0], [2.0, 0.5]])
    result = jax.jit(jax.vmap(compare_models))(data)
    truth = 1 / (1 + np.exp((data[:, 1] ** 2 - data[:, 0] ** 2) / 4))
    assert np.all(result.status == bj.Status.OK) and np.all(result.stderr["a"] < 0.005)
    assert np.all(np.abs(result.probability["a"] - truth) < 4 * result.stderr["a"])


def build_rate_model(*shape):
    return bj.Model({"rate": bj.positive(*shape)}, compute_rate_prior, compute_flat_likelihood)


def compute_rate_prior(params, data):
    return gamma.logpdf(params["rate"], 3.0).sum()


def compute_flat_likelihood(params, data):
    return 0.0


def split_rate(params, u):
    return {"rate": 2 * params["rate"] * jnp.stack([u, 1 - u])}


def merge_rates(params, u):
    return {"rate": params["rate"].mean()}, params["rate"][0] / params["rate"].sum()


RATE_MODELS = {"one": build_rate_model(), "two": build_rate_model(2), "other": build_rate_model()}
FITS = {
    name: bj.variational.StudentT(np.ones(model.dim), np.full(model.dim, 0.7))
    for name, model in RATE_MODELS.items()
}
SPLIT = bj.Move("one", "two", split_rate, merge_rates, auxiliary=dist.Beta(2.0, 2.0))
# This move often proposes a negative rate.
SHIFT = bj.Move("one", "other", lambda p, _: {"rate": p["rate"] - 2}, lambda p, _: {"rate": p["rate"] + 2})


def test_user_moves_recover_prior_for_flat_likelihood():
    prior = {"one": 0.2, "two": 0.5, "other": 0.3}
    result = bj.reversible_jump(KEY, RATE_MODELS, [SPLIT, SHIFT], prior=prior, proposals=FITS, tol=0.05)
    for name, probability in prior.items():
        assert abs(result.probability[name] - probability) < 4 * result.stderr[name] < 0.06
    rate = bj.expectation(KEY, result.draws["two"], lambda params: params["rate"].mean())
    assert abs(rate.value - 3) < 4 * rate.stderr < 0.2


def test_reversible_jump_returns_not_converged_for_unmixed_chains():
    rarely_accepted = dataclasses.replace(SPLIT, auxiliary=dist.Beta(3000.0, 3.0))
    with pytest.warns(bj.EvidenceWarning, match="NOT_CONVERGED"):
        result = bj.reversible_jump(KEY, RATE_MODELS, [rarely_accepted, SHIFT], proposals=FITS, max_steps=5e4)
    assert np.isnan(result.probability["one"]) and np.isnan(result.log_bayes_factor("one", "two").value)
    with pytest.raises(ValueError, match="not reliable"):
        bj.decide(result)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": {"one": -1, "two": 1, "other": 1}}, "negative.*'one'|'one'.*negative"),
        ({"prior": {"one": 1, "too": 1, "other": 1}}, "'too'"),
        (
            {"moves": [dataclasses.replace(SPLIT, auxiliary=2), SHIFT]},
            r"'one' to 'two' do not match.*1 \+ 2 and 2 \+ 0",
        ),
        ({"moves": [dataclasses.replace(SPLIT, target="three"), SHIFT]}, "'one' to 'three' must connect"),
        ({"moves": [SPLIT]}, r"from 'one' to \['other'\]"),
        (
            {"moves": [SPLIT, dataclasses.replace(SHIFT, forward=lambda p, _: {})]},
            r"forward of .* exactly \['rate'\]",
        ),
        (
            {"moves": [SPLIT, dataclasses.replace(SHIFT, backward=lambda p, _: p)]},
            "'one' to 'other' is not the inverse",
        ),
        ({"proposals": FITS | {"one": FITS["two"]}}, r"models\['one'\]: proposal has dimension 2"),
        (
            {"models": RATE_MODELS | {"one": dataclasses.replace(build_rate_model(), improper="rate")}},
            "improper priors on",
        ),
        ({"models": {"one": build_rate_model()}}, "dict of 2 to"),
    ],
)
def test_reversible_jump_rejects_invalid_input(settings, message):
    with pytest.raises(ValueError, match=message):
        bj.reversible_jump(KEY, **{"models": RATE_MODELS, "proposals": FITS, **settings})
