import dataclasses

import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core.evidence import RequiredCheck
from bayesjax.core.structure import ModelStructure
from tests.batch.problems import GridSum, assert_matches_closed_form

KEY, PLAN = jax.random.key(0), bj.Plan([GridSum()])
Y = np.random.default_rng(0).normal(size=(6, 12))


@dataclasses.dataclass(frozen=True)
class ClosedForm(bj.Method):
    """Reads the data in NumPy, so it can be neither traced nor given padded rows."""

    name = "closed_form"
    requires_prior_scan = False
    is_traceable = False

    def run(self, state):
        y = np.asarray(state.model.data["y"])
        covariance = np.eye(len(y)) + float(state.model.data["sd"]) ** 2
        log_z = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + y @ np.linalg.solve(covariance, y)) / 2
        return bj.MethodResult(log_z, 1e-9)


@dataclasses.dataclass(frozen=True)
class NeedsCheckIfPositive(bj.Method):
    name = "needs_check_if_positive"
    requires_prior_scan = False

    def run(self, state):
        check = (state.model.data > 0) * np.int32(RequiredCheck.STRUCTURED_METHOD)
        return bj.MethodResult(0.0, 1e-3, required_check=check)


def test_each_data_set_matches_evidence_with_same_plan(model):
    results = bj.evidence_batch(KEY, model, {"y": Y}, plan=PLAN)
    assert_matches_closed_form(results, Y)
    assert (results.method == "grid_sum").all() and len(set(results.stderr)) == len(Y)
    for index in (0, 5):
        key, data = jax.random.fold_in(KEY, index), model.data | {"y": Y[index]}
        expected = bj.evidence(key, model.with_data(data), plan=PLAN)
        assert results.stderr[index] == pytest.approx(expected.stderr, rel=1e-9)
        assert results.diagnostics["evaluations"][index] == expected.diagnostics["evaluations"]


def test_data_set_that_plan_does_not_fit_fails_and_compiles_nothing(model, count_compilations):
    bj.evidence_batch(KEY, model, {"y": Y}, plan=PLAN)
    y, results = Y + 15 * (np.arange(len(Y)) == 2)[:, None], []
    with pytest.warns(bj.EvidenceWarning, match="MISSED_MASS in 1 of 6"):
        count = count_compilations(lambda: results.append(bj.evidence_batch(KEY, model, {"y": y}, plan=PLAN)))
    assert count == 0 and np.flatnonzero(np.isnan(results[0].log_z)).tolist() == [2]


def test_estimate_that_needs_an_omitted_check_is_not_applicable():
    model = bj.Model({"x": bj.real(3)}, lambda p, d: 0.0, lambda p, d: 0.0, 0.0, prior_is_normalized=True)
    model = dataclasses.replace(model, log_prior=lambda p, d: jax.scipy.stats.norm.logpdf(p["x"]).sum())
    with pytest.warns(bj.EvidenceWarning, match="NOT_APPLICABLE in 1 of 2"):
        results = bj.evidence_batch(KEY, model, [-1.0, 1.0], plan=bj.Plan([NeedsCheckIfPositive()]))
    assert results.status.tolist() == [bj.Status.OK, bj.Status.NOT_APPLICABLE]


def test_traced_batch_runs_plan(model):
    results = jax.jit(lambda y, plan: bj.evidence_batch(KEY, model, {"y": y}, plan=plan))(Y, PLAN)
    assert results.method == "grid_sum"
    assert_matches_closed_form(jax.device_get(results), Y)


def test_untraceable_method_gets_unpadded_data(model):
    samples = [Y[0], Y[1, :7]]
    results = bj.evidence_batch(KEY, model, {"y": samples}, plan=bj.Plan([ClosedForm()]))
    assert_matches_closed_form(results, samples)
    assert (results.method == "closed_form").all()


def test_checkpoint_keeps_method_names_and_rejects_other_plans(model, tmp_path):
    first = bj.evidence_batch(KEY, model, {"y": Y}, tmp_path, plan=PLAN)
    resumed = bj.evidence_batch(KEY, model, {"y": Y}, tmp_path, plan=bj.Plan([GridSum()]))
    assert (resumed.method == "grid_sum").all() and resumed.to_frame().equals(first.to_frame())
    assert len(list(tmp_path.iterdir())) == 1
    for plan in (None, bj.Plan([GridSum(step=0.1)]), bj.Plan([GridSum(), ClosedForm()])):
        with pytest.raises(ValueError, match="made with another plan"):
            bj.evidence_batch(KEY, model, {"y": Y}, tmp_path, plan=plan)


def test_invalid_plan_raises(model):
    with pytest.raises(ValueError, match="plan must come from"):
        bj.evidence_batch(KEY, model, {"y": Y}, plan="grid_sum")
    with pytest.raises(ValueError, match="plan is for 3 free coordinates"):
        bj.evidence_batch(KEY, model, {"y": Y}, plan=bj.Plan(PLAN.methods, ModelStructure(dim=3)))
