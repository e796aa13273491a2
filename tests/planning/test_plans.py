import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core.prior_scan import check_model
from bayesjax.core.structure import ModelStructure
from bayesjax.engine import progress
from bayesjax.planning.method_selection import select_methods
from benchmarks import switchable
from benchmarks.switchable import FUNNEL, MODEL, REGULAR, TWO_MODES

KEY = jax.random.key(0)
LOG_Z = switchable.compute_log_z(REGULAR)


@dataclasses.dataclass(frozen=True)
class Constant(bj.Method):
    """A user's method that reports a given estimate, and no points."""

    name = "constant"
    log_z: float
    stderr: float = 0.001
    always_runs: bool = False

    def should_run(self, state):
        return self.always_runs or super().should_run(state)

    def run(self, state):
        return bj.MethodResult(self.log_z, self.stderr, evaluations=7)


class Inapplicable(bj.Method):
    name = "inapplicable"

    def is_applicable(self, structure):
        return structure.dim > 100

    def run(self, state):
        raise AssertionError("a method that does not apply must not run")


@pytest.fixture(scope="module")
def plan():
    return bj.build_plan(KEY, MODEL)


def stack_data(*data_sets):
    return jax.tree.map(lambda *values: np.stack(values), *data_sets)


def test_select_methods_omits_those_that_cannot_apply():
    def get_names(**fields):
        return [method.name for method in select_methods(ModelStructure(**fields))]

    assert get_names(dim=5, is_differentiable=False) == ["smc", "smc_restart"]
    assert get_names(dim=5, is_complete=True) == ["mode_search", "importance_sampling", "smc", "smc_restart"]
    assert get_names(dim=5000) == ["structure_detection", "hierarchical"]


def test_build_plan_keeps_the_methods_that_the_pilot_needed(plan, assert_right):
    assert repr(plan) == "Plan(mode_search, importance_sampling)"
    assert bj.evidence(KEY, MODEL, plan=plan).log_z == bj.evidence(KEY, MODEL).log_z
    with pytest.warns(bj.EvidenceWarning, match="NOT_APPLICABLE|POOR_OVERLAP|HEAVY_TAILS|NOT_CONVERGED"):
        assert np.isnan(bj.evidence(KEY, MODEL.with_data(FUNNEL), plan=plan).log_z)


def test_plan_runs_the_same_algorithm_under_jit_and_vmap(plan):
    data_sets = [REGULAR, REGULAR | {"scale_sd": 0.3}, TWO_MODES]
    run = jax.jit(jax.vmap(lambda data, plan: bj.evidence(KEY, MODEL.with_data(data), plan=plan), (0, None)))
    with jax.enable_x64(True):
        traced = run.trace(stack_data(*data_sets), plan)
        results = jax.device_get(traced.lower().compile()(stack_data(*data_sets), plan))
    assert "callback" not in str(traced.jaxpr)
    assert results.status.tolist() == [bj.Status.OK, bj.Status.OK, bj.Status.NOT_APPLICABLE]
    for index, data in enumerate(data_sets[:2]):
        expected = bj.evidence(KEY, MODEL.with_data(data), plan=plan)
        assert abs(results.log_z[index] - expected.log_z) < 0.1 * expected.stderr


def test_trace_without_plan_runs_further_methods_on_the_host_and_has_gradients():
    def compute_log_z(y, data):
        result = bj.evidence(KEY, MODEL.with_data(data | {"y": y}))
        return result.log_z, result

    data_sets = [REGULAR, TWO_MODES, REGULAR | {"shift": -1e7}]
    data = stack_data(*data_sets)
    gradients, results = jax.jit(jax.vmap(jax.grad(compute_log_z, has_aux=True)))(data["y"], data)
    errors = np.abs(results.log_z[:2] - np.array([switchable.compute_log_z(data) for data in data_sets[:2]]))
    assert np.all(errors < 4 * results.stderr[:2]) and np.all(results.stderr[:2] <= 0.01)
    assert results.method[:2].tolist() == ["importance_sampling"] * 2
    np.testing.assert_allclose(
        gradients[0], switchable.compute_effect_means(REGULAR) - switchable.Y, rtol=0.01
    )
    assert results.status[2] == bj.Status.ROUNDING and np.isnan(gradients[2]).all()


def test_user_method_ends_the_run_only_if_it_meets_tol(plan, assert_right):
    result = bj.evidence(KEY, MODEL, plan=bj.Plan([Inapplicable(), Constant(LOG_Z), *plan], plan.structure))
    assert (result.log_z, result.method, result.diagnostics["evaluations"]) == (LOG_Z, "constant", 7)
    assert result.draws is None
    result = bj.evidence(KEY, MODEL, plan=bj.Plan([Constant(LOG_Z, 0.1), *plan], plan.structure))
    assert_right(result, LOG_Z)
    assert [attempt.method for attempt in result.attempts] == ["constant", "importance_sampling"]
    with pytest.warns(bj.EvidenceWarning, match="IMPRECISE"):
        assert bj.evidence(KEY, MODEL, plan=bj.Plan([Constant(LOG_Z, 0.1)])).log_z == LOG_Z


def test_method_without_points_has_a_nan_gradient():
    def compute_log_z(y):
        return bj.evidence(KEY, MODEL.with_data(REGULAR | {"y": y}), plan=bj.Plan([Constant(-1.0)])).log_z

    value, gradient = jax.value_and_grad(compute_log_z)(switchable.Y)
    assert value == -1 and jnp.isnan(gradient).all()


@pytest.mark.parametrize("offset", [-1.0, 1.0])
def test_conflict_in_either_direction_gives_disagreement(offset, plan):
    conflicting = bj.Plan([*plan, Constant(LOG_Z + offset, always_runs=True)], plan.structure)
    with pytest.warns(bj.EvidenceWarning, match="DISAGREEMENT"):
        assert np.isnan(bj.evidence(KEY, MODEL, plan=conflicting).log_z)


def test_num_posterior_draws_sets_the_number_of_distinct_draws(plan):
    assert bj.evidence(KEY, MODEL, num_posterior_draws=10).draws["effects"].shape == (1, 10, 3)
    draws = bj.evidence(KEY, MODEL, num_posterior_draws=20_000).draws
    assert draws["log_sd"].shape == (1, 20_000) and len(np.unique(draws["log_sd"])) > 15_000


def test_evaluations_equal_the_calls_of_the_likelihood(assert_right):
    calls = []

    def log_likelihood(params, y):
        calls.append(None)
        return -((y - params["x"]) ** 2 + np.log(2 * np.pi)) / 2

    model = bj.from_numpy(
        {"x": bj.real()}, lambda p, y: -(p["x"] ** 2 + np.log(2 * np.pi)) / 2, log_likelihood, 1.0
    )
    calls.clear()
    result = bj.evidence(KEY, model)
    assert_right(result, -0.25 - np.log(4 * np.pi) / 2)
    assert result.diagnostics["evaluations"] == len(calls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": ["smc"]}, "plan must come from"),
        ({"plan": bj.Plan([Constant(0.0)]), "method": "smc"}, "plan requires method='auto'"),
        ({"plan": bj.Plan([Constant(0.0)], ModelStructure(dim=2))}, "plan is for 2 free coordinates"),
        ({"num_posterior_draws": 0}, "num_posterior_draws"),
        ({"num_posterior_draws": 10**9}, "num_posterior_draws must be at most"),
        ({"draws": {}, "method": "smc"}, "draws requires method"),
        ({"draws": {"log_sd": np.ones(1000)}}, "no values for the parameter 'effects'"),
    ],
)
def test_evidence_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        bj.evidence(KEY, MODEL, **options)


def test_evidence_rejects_a_model_with_no_finite_point():
    with pytest.raises(ValueError, match="no finite starting point"):
        bj.evidence(KEY, MODEL.with_data(REGULAR | {"shift": -np.inf}), method="importance_sampling")


def test_progress_bar_names_the_method_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    bj.evidence(KEY, MODEL)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bj.evidence(KEY, MODEL, progress=False)
    assert capsys.readouterr().err == ""
    bj.evidence(KEY, MODEL)
    assert "importance_sampling" in capsys.readouterr().err


def test_traced_hierarchical_prior_is_not_taken_for_an_unnormalised_product():
    assert not jax.jit(lambda data: check_model(KEY, MODEL.with_data(data)).improper.any())(FUNNEL)
