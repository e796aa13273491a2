"""The choice of stages, and the route of each data set through them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.batch import blocks
from bayesjax.batch.stages import Stage, choose_stages
from tests.batch.problems import (
    BLOCK_MEMORY,
    GridSum,
    assert_matches_closed_form,
    compute_log_likelihood,
    compute_log_prior,
)

KEY, PLAN = jax.random.key(0), bj.Plan([GridSum()])
Y = np.random.default_rng(0).normal(size=(10, 12))


@dataclasses.dataclass(frozen=True)
class FailsAbove(bj.Method):
    """Reports `limit` as its estimate and its evaluations, and fails if the first observation is larger."""

    name = "smc"
    requires_prior_scan = False

    limit: float

    def run(self, state):
        status = (state.model.data["y"][0] > self.limit) * np.int32(bj.Status.POOR_OVERLAP)
        return bj.MethodResult(self.limit, 1e-3, status, evaluations=self.limit)


@pytest.fixture(scope="module")
def indexed_model():
    def compute_scaled_log_prior(params, data):
        return compute_log_prior(params, data) + jnp.log(data["mass"])

    def compute_indexed_log_likelihood(params, data):
        return compute_log_likelihood(params, {"y": data["y"][data["rows"]]})

    data = {"y": Y[0], "sd": 2.0, "rows": np.arange(12), "mass": 1.0}
    return bj.Model({"mean": bj.real()}, compute_scaled_log_prior, compute_indexed_log_likelihood, data)


def make_data(mass):
    return {"y": Y, "rows": np.tile(np.arange(12), (len(Y), 1)), "mass": np.resize(mass, len(Y))}


def test_first_stage_errors_cover_closed_form(model):
    y = np.random.default_rng(1).normal(size=(400, 12))
    results = bj.evidence_batch(KEY, model, {"y": y}, memory=BLOCK_MEMORY)
    quadratic = np.sum(y**2, 1) - 4 * y.sum(1) ** 2 / 49
    z_scores = (results.log_z + (12 * np.log(2 * np.pi) + np.log(49) + quadratic) / 2) / results.stderr
    assert (results.method == "importance_sampling").all() and results.stderr.max() <= 0.01
    assert np.mean(np.abs(z_scores) < 2) > 0.93 and np.abs(z_scores).max() < 6 and z_scores.std() > 0.2


def test_second_stage_matches_closed_form(model, monkeypatch):
    monkeypatch.setattr(blocks, "choose_stages", lambda pilot: choose_stages(pilot)[1:])
    results = bj.evidence_batch(KEY, model, {"y": Y[:4]})
    assert_matches_closed_form(results, Y[:4])
    # One iteration of the unbatched fallback would take more.
    assert (results.diagnostics["evaluations"] < 2**14).all()


def test_failures_go_to_next_stage_and_then_run_unbatched(model, monkeypatch):
    stages = tuple(Stage(bj.Plan([FailsAbove(limit)]), 1) for limit in (1.0, 2.0))
    monkeypatch.setattr(blocks, "choose_stages", lambda pilot: stages)
    monkeypatch.setattr(blocks, "select_methods", lambda structure: (FailsAbove(4.0),))
    with pytest.warns(bj.EvidenceWarning, match="POOR_OVERLAP in 1 of 4"):
        results = bj.evidence_batch(KEY, model, {"y": np.repeat([[3.0], [0.0], [5.0], [1.5]], 12, 1)})
    np.testing.assert_array_equal(results.log_z, [4, 1, np.nan, 2])
    np.testing.assert_array_equal(results.diagnostics["evaluations"], [7, 1, 7, 3])


def test_index_out_of_range_or_wrong_mass_invalidates_only_that_data_set(indexed_model):
    data = make_data(1.0)
    data["rows"][4] += 1
    data["mass"][7] = 0.5
    with pytest.warns(bj.EvidenceWarning, match="INVALID_INPUT in 2 of 10"):
        results = bj.evidence_batch(KEY, indexed_model, data, plan=PLAN)
    assert np.flatnonzero(results.status).tolist() == [4, 7]
    assert_matches_closed_form(results[results.reliable], Y[results.reliable])


def test_wrong_mass_in_every_data_set_raises(indexed_model):
    with pytest.raises(ValueError, match=r"mass is 0\.5"):
        bj.evidence_batch(KEY, indexed_model, make_data(0.5), plan=PLAN)


def test_normalize_prior_divides_each_data_set_by_its_mass(indexed_model):
    model, data = dataclasses.replace(indexed_model, normalize_prior=True), make_data([0.5, 3.0, 1.0])
    results = bj.evidence_batch(KEY, model, data, plan=PLAN)
    assert_matches_closed_form(results, Y)
    np.testing.assert_allclose(results.diagnostics["log_prior_mass"], np.log(data["mass"]), atol=0.002)
