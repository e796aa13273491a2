"""Every method under jit, vmap and grad, with a plan and without, and its count of evaluations."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from bayesjax.estimators.nested import NestedLaplace
from bayesjax.estimators.searches import ModeSearch
from benchmarks import switchable
from benchmarks.problems import linear_regression
from benchmarks.switchable import EIGHT_MODES, FUNNEL, MODEL, REGULAR

KEY = jax.random.key(0)


def build_nested_plan(model):
    return bj.Plan([ModeSearch(), NestedLaplace()], bj.build_plan(KEY, model).structure)


CASES = {
    "hierarchical": (FUNNEL, lambda model: bj.build_plan(KEY, model)),
    "nested_laplace": (FUNNEL, build_nested_plan),
    "smc_bridge": (EIGHT_MODES, lambda model: bj.build_plan(KEY, model)),
}


@pytest.mark.parametrize("method", CASES)
def test_plan_is_compiled_whole_under_jit_and_vmap(method, assert_right):
    data, build = CASES[method]
    plan, ys = build(MODEL.with_data(data)), data["y"] + np.array([[0.0], [0.2]])

    def estimate(y, plan):
        return bj.evidence(KEY, MODEL.with_data(data | {"y": y}), plan=plan)

    traced = jax.jit(lambda ys, plan: jax.vmap(estimate, (0, None))(ys, plan), static_argnums=1).trace(
        ys, plan
    )
    assert "callback" not in str(traced.jaxpr)
    results = traced.lower().compile()(ys)
    for index, y in enumerate(ys):
        assert_right(results[index], switchable.compute_log_z(data | {"y": y}), tol=0.05)
        assert results[index].method == method


@pytest.mark.parametrize("method", ["auto", "hierarchical"])
def test_traced_funnel_without_plan_equals_the_plain_call(method):
    with jax.enable_x64(True):
        result = jax.device_get(
            jax.jit(lambda data: bj.evidence(KEY, MODEL.with_data(data), method=method))(FUNNEL)
        )
    expected = bj.evidence(KEY, MODEL.with_data(FUNNEL), method=method)
    assert result.method == "hierarchical" and abs(result.log_z - expected.log_z) < 1e-9
    assert result.draws["effects"].shape == (1, 2048, 3) and result.draws.ess > 1000


def test_concrete_model_is_planned_at_trace_time(assert_right):
    result = jax.jit(lambda key: bj.evidence(key, MODEL.with_data(FUNNEL)))(jax.random.key(3))
    assert_right(result, switchable.compute_log_z(FUNNEL))
    assert result.method == "hierarchical" and result.method_index == 1


def test_traced_draws_and_many_dimensions(assert_right):
    draws = switchable.sample_posterior(REGULAR)
    stacked = jax.tree.map(lambda x: np.stack([x, 1.3 * x]), draws)
    results = jax.jit(jax.vmap(lambda draws: bj.evidence(KEY, MODEL, draws=draws)))(stacked)
    assert results.method.tolist() == ["bridge_sampling", "importance_sampling"]
    for index in range(2):
        assert_right(results[index], switchable.compute_log_z(REGULAR))
    model, expected, _ = linear_regression(40, 400)
    assert_right(jax.jit(bj.evidence)(KEY, model), expected)


def test_host_methods_run_on_one_core_with_device_constants():
    code = """
import jax, jax.numpy as jnp, numpy as np, bayesjax as bj
constant = jax.device_put(jnp.full(300, 4.0), jax.devices()[0])
def estimate(scale):
    log_density = lambda x: -0.5 * jnp.mean((x[0] ** 2 - constant) ** 2) * scale[0, 0]
    return bj.evidence(jax.random.key(0), bj.Model.from_log_density(log_density, np.zeros(1))).log_z
run = jax.jit(lambda a: estimate(jnp.tanh(a @ a)) - estimate(jnp.tanh(2 * a @ a)))
print(*(float(run(jnp.ones((600, 600)))) for _ in range(2)))
"""
    output = subprocess.run(
        ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-c", code],
        capture_output=True,
        text=True,
        check=True,
        timeout=280,
    )
    assert output.stdout.split() == ["0.0", "0.0"]


CALL_COUNTS = []


@jax.custom_jvp
def count_calls(x):
    def record(x):
        CALL_COUNTS.append(x.size // 3)
        return x

    return jax.pure_callback(
        record, jax.ShapeDtypeStruct((3,), np.float32), x.astype(np.float32), vmap_method="broadcast_all"
    )


count_calls.defjvp(lambda primals, tangents: (count_calls(*primals), tangents[0].astype(np.float32)))


def compute_counted_likelihood(params, data):
    effects = params["effects"]
    return switchable.log_likelihood({"effects": effects + 1e-30 * count_calls(effects) * effects}, data)


@pytest.mark.parametrize("method", [*CASES, "bridge_sampling"])
def test_evaluations_count_every_call_of_the_likelihood(method):
    data = CASES[method][0] if method in CASES else REGULAR
    model = dataclasses.replace(MODEL, log_likelihood=compute_counted_likelihood, data=data)
    plan = build_nested_plan(MODEL.with_data(data)) if method == "nested_laplace" else None
    CALL_COUNTS.clear()
    result = bj.evidence(
        KEY, model, plan=plan, draws=None if method in CASES else switchable.sample_posterior(data)
    )
    assert result.method == method and result.reliable
    assert result.diagnostics["evaluations"] == pytest.approx(sum(CALL_COUNTS), rel=0.01)


def test_conflict_restarts_tempering_and_finds_the_spike(assert_right):
    """Tempering from the prior misses a narrow spike that the mode search finds (Brewer et al. 2011)."""

    def log_likelihood(params, data):
        slab, spike = norm.logpdf(params["u"], 0.5, 0.1).sum(), norm.logpdf(params["u"], 0.45, 0.008).sum()
        return jnp.logaddexp(slab, np.log(30) + spike)

    def sample_prior(key, data):
        return {"u": jax.random.uniform(key, (6,))}

    model = bj.Model({"u": bj.interval(0, 1, 6)}, lambda p, data: 0.0, log_likelihood, None, sample_prior)
    results = [bj.evidence(jax.random.key(seed), model) for seed in range(6)]
    restarted = [r for r in results if any(a.status == bj.Status.DISAGREEMENT for a in r.attempts)]
    assert restarted
    for result in restarted:
        assert_right(result, np.log(31))
