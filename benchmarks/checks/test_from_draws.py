"""Bridge and reciprocal importance sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import signal

import bayesjax as bj
from bayesjax.core.given_draws import read_points
from bayesjax.numerics.precision import full_precision
from bayesjax.variational import Gaussian
from benchmarks.problems import unit_gaussian

KEY = jax.random.key(0)
MODEL, TRUTH, _ = unit_gaussian(5)


def posterior_draws(seed=0, correlation=0.0, shift=0.0, width=1.0, shape=(4, 1000, 5)):
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return {
        "theta": 0.5 + np.sqrt(0.5) * (shift + width * signal.lfilter([1], [1, -correlation], noise, axis=1))
    }


def test_evidence_bridges_from_good_draws(assert_right):
    result = bj.evidence(KEY, MODEL, draws=posterior_draws())
    assert_right(result, TRUTH)
    assert result.method == "bridge_sampling" and len(result.attempts) == 1


@pytest.mark.parametrize("fault", [{"shift": 0.5}, {"width": 0.7}])
def test_draws_from_another_density_are_caught(fault, assert_right):
    draws = posterior_draws(**fault)
    for estimator in (bj.bridge_sampling, bj.reciprocal_importance_sampling):
        with pytest.warns(bj.EvidenceWarning, match="DRAWS_MISMATCH"):
            assert np.isnan(estimator(KEY, MODEL, draws).log_z)
    with pytest.warns(bj.EvidenceWarning, match="did not use the draws"):
        assert_right(bj.evidence(KEY, MODEL, draws=draws), TRUTH)


@pytest.mark.parametrize(
    "estimate",
    [
        lambda key, draws: bj.bridge_sampling(key, MODEL, draws),
        lambda key, draws: bj.bridge_sampling(
            key, MODEL, draws, Gaussian(np.full(5, 0.2), np.full(5, 0.8)), warp=True, num_proposals=1024
        ),
        lambda key, draws: bj.thames(key, MODEL, draws),
    ],
    ids=["bridge", "warp", "thames"],
)
def test_error_bars_allow_for_autocorrelation(estimate):
    results = [estimate(jax.random.key(seed), posterior_draws(seed, 0.95)) for seed in range(200)]
    scores = np.array([(result.log_z - TRUTH) / result.stderr for result in results])
    assert np.mean(np.abs(scores) < 2) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / len(scores))
    assert scores.std() > 0.5


def test_bridge_with_fewer_draws_in_a_fold_than_dimensions(assert_right):
    model, truth, _ = unit_gaussian(200)
    assert_right(bj.bridge_sampling(KEY, model, posterior_draws(shape=(1, 240, 200))), truth, tol=0.1)


def test_truncation_corrects_a_proposal_that_is_too_wide(assert_right):
    model, truth, _ = unit_gaussian(1)
    draws, wide = posterior_draws(shape=(4, 1000, 1)), Gaussian([0.5], [3.0])
    assert_right(bj.reciprocal_importance_sampling(KEY, model, draws, wide), truth, tol=0.03)
    with pytest.warns(bj.EvidenceWarning, match="HEAVY_TAILS"):
        assert not bj.reciprocal_importance_sampling(KEY, model, draws, wide, truncate=False).reliable
    with pytest.warns(bj.EvidenceWarning, match="POOR_OVERLAP"):
        assert not bj.bridge_sampling(KEY, model, draws, Gaussian([30.0], [1.0])).reliable


def test_harmonic_mean_is_reliable_only_with_finite_variance(assert_right):
    def run(prior_sd):
        model = bj.Model.from_priors({"theta": dist.Normal(0.0, prior_sd)}, noisy_observation, 1.0)
        variance = 1 / (1 + prior_sd**-2)
        return bj.harmonic_mean(
            KEY, model, np.random.default_rng(0).normal(variance, np.sqrt(variance), 4000)
        )

    assert_right(run(0.3), float(dist.Normal(0, np.hypot(1, 0.3)).log_prob(1.0)))
    for prior_sd in (1.2, 10.0):
        with pytest.warns(bj.EvidenceWarning, match="HEAVY_TAILS"):
            assert not run(prior_sd).reliable


def noisy_observation(params, y):
    return dist.Normal(params["theta"]).log_prob(y)


def test_estimators_from_draws_under_jit_and_vmap():
    def both(draws):
        return bj.bridge_sampling(KEY, MODEL, draws), bj.reciprocal_importance_sampling(KEY, MODEL, draws)

    stacked = {"theta": np.stack([posterior_draws()["theta"], posterior_draws(shift=0.5)["theta"]])}
    for result in jax.jit(jax.vmap(both))(stacked):
        assert abs(result.log_z[0] - TRUTH) < 4 * result.stderr[0] < 0.04
        assert result.status[1] == bj.Status.DRAWS_MISMATCH


COIN = bj.Model({"p": bj.interval(0, 1)}, lambda p, k: 0.0, lambda p, k: (10 - k) * jnp.log1p(-p["p"]), 0)
BIAS = np.random.default_rng(0).beta(1, 11, 3000)


def test_draws_as_saved_give_the_same_value(assert_right):
    expected = bj.bridge_sampling(KEY, COIN, {"p": BIAS})
    assert_right(expected, -np.log(11))
    for saved in (
        {"p": BIAS[:, None], "odds": BIAS / (1 - BIAS)},
        {"p": [BIAS[:1000], BIAS[1000:]]},
        [{"p": BIAS[:1000]}, {"p": BIAS[1000:]}],
        {"p": BIAS.reshape(3, 1000).tolist()},
        bj.Draws({"p": BIAS[None]}),
    ):
        assert bj.bridge_sampling(KEY, COIN, saved).log_z == expected.log_z
    assert (BIAS.round(3) == 0).any()
    assert_right(bj.bridge_sampling(KEY, COIN, {"p": BIAS.round(3)}), -np.log(11))


@pytest.mark.parametrize(
    ("model", "draws", "message"),
    [
        (COIN, {"p": []}, "at least"),
        (COIN, {"q": BIAS}, "no values for the parameter 'p'"),
        (COIN, {"p": 0 * BIAS + 0.5}, "'p'.*constant"),
        (COIN, {"p": np.log(BIAS)}, "'p'.*outside its support"),
        (COIN, {"p": np.append(BIAS, np.nan)}, "'p'.*NaN"),
        (MODEL, {"theta": posterior_draws()["theta"].round()}, "'theta'.*discrete"),
        (MODEL, {"theta": np.ones((1000, 4))}, "'theta'.*shape"),
    ],
)
def test_bad_draws_are_named(model, draws, message):
    with pytest.raises(ValueError, match=message), full_precision(float64=True):
        read_points(model, draws)
