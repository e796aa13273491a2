import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from benchmarks import hard_problems
from benchmarks.problems import unit_gaussian

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "method", "num_seeds"),
    [
        ("eight schools, centred", "hierarchical", 20),
        ("shared shrinkage", "nested_laplace", 3),
        ("two modes", "importance_sampling", 20),
        ("scales 1e10 apart", "importance_sampling", 20),
        ("unscaled Poisson", "importance_sampling", 20),
        ("three labels, n=9", "smc_bridge", 3),
    ],
)
def test_default_call_matches_known_evidence_of_hard_posteriors(name, method, num_seeds):
    model, truth, _ = hard_problems.BUILDERS[name]()
    results = [bj.evidence(jax.random.key(seed), model) for seed in range(num_seeds)]
    scores = np.array([(result.log_z - truth) / result.stderr for result in results])
    assert np.abs(scores).max() < 5
    # Binomial(20, 0.05) exceeds 4 with probability 0.003.
    assert np.sum(np.abs(scores) > 2) <= 1 + num_seeds // 6
    assert max(result.stderr for result in results) <= 0.01
    assert results[0].method == method
    assert all(attempt.status != bj.Status.OK for attempt in results[0].attempts[:-2])

    if "labels" in name:
        largest = results[0].draws["mu"][0].argmax(1)
        np.testing.assert_allclose(
            np.bincount(largest) / len(largest), 1 / 3, atol=4 * np.sqrt(0.25 / results[0].draws.ess)
        )


def test_draws_from_one_mode_do_not_hide_the_other(assert_right):
    model, truth, _ = hard_problems.two_modes()
    draws = {"x": np.random.default_rng(0).normal(-500 / 101, np.sqrt(100 / 101), (4, 1000, 5))}
    with pytest.warns(bj.EvidenceWarning, match="MISSED_MASS"):
        assert_right(bj.evidence(KEY, model, draws=draws), truth)
    with pytest.warns(bj.EvidenceWarning, match="MISSED_MASS"):
        assert not bj.bridge_sampling(KEY, model, draws).reliable
    with pytest.warns(bj.EvidenceWarning, match="MISSED_MASS"):
        assert not bj.importance_sampling(KEY, model, bj.variational.Gaussian([-5] * 5, [1.1] * 5)).reliable


def test_hierarchical_method_fails_on_unsuitable_models():
    with pytest.warns(bj.EvidenceWarning, match="MISSED_MASS"):
        assert not bj.evidence(KEY, hard_problems.two_sided_effects().model, method="hierarchical").reliable
    with pytest.warns(bj.EvidenceWarning, match="NOT_APPLICABLE"):
        assert not bj.evidence(KEY, hard_problems.scales().model, method="hierarchical").reliable


def test_smc_returns_missed_mass_for_funnel_posterior():
    with pytest.warns(bj.EvidenceWarning, match="MISSED_MASS"):
        assert not bj.smc(KEY, hard_problems.shrinkage().model).reliable


def test_smc_from_a_proposal_and_an_unfinished_schedule(assert_right):
    model, truth, _ = unit_gaussian(2)
    start = bj.variational.Gaussian(np.full(2, 8.0), np.full(2, 3.0))
    assert_right(bj.smc(KEY, model, start=start), truth)
    with pytest.warns(bj.EvidenceWarning, match="UNFINISHED"):
        assert np.isnan(bj.smc(KEY, model, start=start, max_evaluations=1000).log_z)


def test_smc_without_a_gradient(assert_right):
    def outside_jax(x):
        return (-0.5 * np.sum((x - 1) ** 2, -1) - np.log(2 * np.pi)).astype(np.float32)

    def log_likelihood(params, data):
        return jax.pure_callback(
            outside_jax,
            jax.ShapeDtypeStruct((), np.float32),
            params["x"].astype("float32"),
            vmap_method="expand_dims",
        )

    model = bj.Model({"x": bj.real(2)}, lambda p, data: norm.logpdf(p["x"]).sum(), log_likelihood)
    assert not model.differentiable
    assert_right(bj.evidence(KEY, model), unit_gaussian(2).truth)
