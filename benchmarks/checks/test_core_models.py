"""Whole estimates for the properties that tests/core checks on a density or an array."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from bayesjax.numerics.precision import full_precision
from tests.core.test_draw_order import simulate_chains
from tests.core.test_model import return_zero
from tests.core.test_snapshots import (
    KEY,
    SETTINGS,
    Y,
    build_model,
    compute_log_z,
    log_likelihood,
    numpyro_model,
)
from tests.core.test_snapshots import set_sd as set_sd


def test_evidence_of_numpyro_model_uses_values_read_at_construction(set_sd, assert_right):
    models = {}
    for sd in (1.0, 100.0, 3.0):
        set_sd(sd)
        models[sd] = bj.from_numpyro(numpyro_model, Y)
    for sd, model in models.items():
        assert_right(bj.evidence(KEY, model), compute_log_z(sd))
    assert_right(bj.evidence(KEY, models[1.0].with_data(models[1.0].data)), compute_log_z(3.0))


def test_prior_sensitivity_reads_current_values(set_sd):
    def build(factor):
        return bj.Model.from_priors({"mean": dist.Normal(0, factor * SETTINGS.sd)}, log_likelihood, Y)

    for sd in (1.0, 5.0):
        set_sd(sd)
        result = bj.prior_sensitivity(KEY, build, build(1 / sd), [2.0])
        expected = compute_log_z(2 * sd) - compute_log_z(1)
        assert abs(result.log_bayes_factor[0] - expected) < 4 * result.stderr[0] < 0.1


def test_new_closures_compile_nothing_and_are_not_retained(count_compilations, assert_right):
    references = []

    def assert_closure_is_correct(sd):
        def prior(params, y):
            return norm.logpdf(params["mean"], np.zeros(1) * sd, sd).sum()

        references.append(weakref.ref(prior))
        assert_right(bj.evidence(KEY, build_model(prior)), compute_log_z(sd))

    assert_closure_is_correct(1.5), assert_closure_is_correct(2.5)
    assert count_compilations(lambda: [assert_closure_is_correct(sd) for sd in (3.5, 4.5, 1.5, 5.5)]) == 0
    gc.collect()
    assert not any(reference() for reference in references[1:])


def test_gradient_reaches_a_value_assigned_after_construction(set_sd):
    model = build_model()

    def compute_estimate(sd):
        SETTINGS.sd = sd
        return bj.evidence(KEY, model).log_z

    assert jax.grad(compute_estimate)(1.0) == pytest.approx(
        (compute_log_z(1.001) - compute_log_z(0.999)) / 0.002, rel=0.02
    )


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_any_key_implementation_gives_the_same_result_in_each_form(implementation, assert_right):
    model = bj.Model.from_priors({"mean": dist.Normal()}, log_likelihood, Y)
    typed = bj.evidence(jax.random.key(1, impl=implementation), model)
    assert_right(typed, compute_log_z(1))
    with jax.default_prng_impl(implementation):
        raw = bj.evidence(jax.random.PRNGKey(1), model)
        draws = bj.gaussian.sample_truncated(
            jax.random.key(1), np.zeros(2), np.eye(2), 0.0, np.inf, num_draws=64
        )
    assert raw.log_z == typed.log_z and (draws.values > 0).all()


def test_gibbs_conditionals_keep_values_read_at_construction(set_sd, assert_right):
    def conditional(state, y):
        variance = 1 / (len(y) + SETTINGS.sd**-2)
        return dist.Normal(variance * y.sum(), variance**0.5)

    samplers = {}
    for sd in (1.0, 3.0):
        set_sd(sd)
        samplers[sd] = bj.gibbs.sampler(build_model(), [bj.gibbs.block("mean", conditional)])
    for sd, sampler in samplers.items():
        assert_right(bj.chib(KEY, sampler), compute_log_z(sd))


def test_prior_on_every_support_has_mass_one(assert_right):
    priors = {
        "half_normal": dist.HalfNormal(2.0),
        "simplex": dist.Dirichlet(np.array([2.0, 3.0, 4.0])),
        "correlation": dist.LKJ(3, 3.0),
        "covariance": dist.Wishart(6.0, np.eye(2)),
        "truncated": dist.TruncatedNormal(0.0, 1.0, low=-1.0, high=2.0),
    }
    model = bj.Model.from_priors(priors, return_zero)
    proposal = bj.variational.StudentT(np.zeros(model.dim), np.ones(model.dim), df=12)
    with full_precision(float64=True):
        noise = np.random.default_rng(0).normal(size=(2**18, proposal.noise_dim))
        log_weights = jax.jit(model.weigh)(proposal, noise)[1]
    assert_right(bj.arrays.importance_sampling(log_weights), 0.0, tol=0.05)


def test_from_log_density_accepts_pytree_position(assert_right):
    def log_density(position):
        return -0.5 * (position[0] - 1e3) ** 2 - 0.5 * jnp.sum(position[1]["a"] ** 2) / 4

    model = bj.Model.from_log_density(log_density, (900, {"a": [0.0, 0.0]}))
    assert_right(bj.evidence(KEY, model), 1.5 * np.log(2 * np.pi) + 2 * np.log(2))


def test_index_out_of_range_gives_invalid_input_under_jit():
    priors = {"a": dist.Normal().expand([3])}
    model = bj.Model.from_priors(priors, lambda p, group: p["a"][group] @ Y, np.array([1, 1, 2, 2, 3]))
    assert jax.jit(bj.prior_monte_carlo)(KEY, model).status == bj.Status.INVALID_INPUT


def test_log_ratios_in_step_walker_order_have_the_same_stderr():
    log_ratios = 0.3 * simulate_chains(0.95, (32, 400))
    expected, actual = map(bj.arrays.reciprocal_importance_sampling, (log_ratios, log_ratios.T))
    assert expected.reliable and actual.reliable and expected.stderr < 0.1
    assert actual.stderr == pytest.approx(expected.stderr, rel=0.15)
