"""A model keeps the values that its functions read when it was built, and compiled code stays bounded."""

import dataclasses
import gc
import pickle
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import bayesjax as bj
from bayesjax.core.boundary import entry_point
from bayesjax.numerics import shared_programs

KEY = jax.random.key(0)
Y = np.array([0.8, 1.9, 1.1, 2.4, 1.5])
SETTINGS = types.SimpleNamespace(sd=1.0, sd_array=np.ones(1))


def compute_log_z(sd, y=Y):
    return stats.multivariate_normal(np.zeros(len(y)), np.eye(len(y)) + sd**2).logpdf(y)


def log_prior(params, y):
    return norm.logpdf(params["mean"], 0, SETTINGS.sd)


def log_likelihood(params, y):
    return norm.logpdf(y, params["mean"]).sum()


def build_model(prior=log_prior):
    return bj.Model({"mean": bj.real()}, prior, log_likelihood, Y)


@entry_point
def evaluate_log_prior(model):
    """Like every estimator, this is given the model with shared programs."""
    return model.free_log_prior(np.array([0.5]))


def numpyro_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, SETTINGS.sd))), obs=y)


def add_log_prior(total, mean):
    return total + log_prior({"mean": mean}, None), None


def get_log_prior(mean):
    return log_prior({"mean": mean}, None)


def add_log_prior_at(index, state):
    return state[0], state[1] + get_log_prior(state[0])


@dataclasses.dataclass
class CallablePrior:
    def __call__(self, params, y):
        return log_prior(params, y)


JITTED, CHECKPOINTED, CALLABLE = jax.jit(log_prior), jax.checkpoint(get_log_prior), CallablePrior()
PRIORS = {
    "attribute": log_prior,
    "array": lambda params, y: norm.logpdf(params["mean"], 0, SETTINGS.sd_array).sum(),
    "callable object": CALLABLE,
    "jit": JITTED,
    "scan": lambda params, y: jax.lax.scan(add_log_prior, 0.0, params["mean"][None])[0],
    "fori_loop": lambda params, y: jax.lax.fori_loop(0, 1, add_log_prior_at, (params["mean"], 0.0))[1],
    "cond": lambda params, y: jax.lax.cond(y[0] > 0, get_log_prior, jnp.zeros_like, params["mean"]),
    "checkpoint": lambda params, y: CHECKPOINTED(params["mean"]),
}


@pytest.fixture
def set_sd():
    def set_value(sd):
        SETTINGS.sd = SETTINGS.sd_array[0] = sd

    yield set_value
    set_value(1.0)


@pytest.mark.parametrize("name", PRIORS)
def test_density_keeps_values_read_at_construction(name, set_sd):
    models = {}
    for sd in (1.0, 100.0, 3.0):
        set_sd(sd)
        models[sd] = build_model(PRIORS[name])
    set_sd(7.0)
    for sd, model in models.items():
        assert model.free_log_prior(np.array([0.5])) == pytest.approx(stats.norm.logpdf(0.5, 0, sd), rel=1e-5)
    assert len({model.compute_fingerprint() for model in models.values()}) == 3


def test_evidence_uses_values_read_at_construction(set_sd, assert_right):
    models = {}
    for sd in (1.0, 100.0, 3.0):
        set_sd(sd)
        models[sd] = build_model()
    for sd, model in models.items():
        assert_right(bj.evidence(KEY, model), compute_log_z(sd))
    assert_right(bj.evidence(KEY, models[1.0].with_data(Y)), compute_log_z(3.0))


def test_numpyro_model_keeps_values_read_at_construction(set_sd):
    first = bj.from_numpyro(numpyro_model, Y)
    set_sd(3.0)
    second = bj.from_numpyro(numpyro_model, Y)
    for model, sd in (first, 1.0), (second, 3.0), (first.with_data(first.data), 3.0):
        assert evaluate_log_prior(model) == pytest.approx(stats.norm.logpdf(0.5, 0, sd))


def test_support_keeps_bound_read_at_construction(set_sd):
    def bounded_model():
        numpyro.sample("x", dist.Uniform(0, SETTINGS.sd * numpyro.sample("top", dist.LogNormal())))

    first = bj.from_numpyro(bounded_model)
    set_sd(4.0)
    second = bj.from_numpyro(bounded_model)
    assert [float(model.constrain(np.zeros(2))["x"]) for model in (first, second)] == [0.5, 2.0]


def test_other_shapes_raise_after_a_value_has_changed(set_sd):
    model = build_model()
    set_sd(2.0)
    with pytest.raises(ValueError, match="changed since the model was built"):
        model.log_prior({"mean": 0.0}, Y[:2])


def test_expectation_reads_current_values(set_sd):
    def scale(params):
        return SETTINGS.sd * params["x"]

    for sd in (1.0, 5.0):
        set_sd(sd)
        assert bj.expectation(KEY, bj.Draws({"x": np.ones((2, 20))}), scale).value == sd


def test_new_closures_compile_nothing_and_are_not_retained(count_compilations):
    references = []

    def check_closures(*sds):
        for sd in sds:

            def prior(params, y, sd=sd):
                return norm.logpdf(params["mean"], np.zeros(1) * sd, sd).sum()

            references.append(weakref.ref(prior))
            assert evaluate_log_prior(build_model(prior)) == pytest.approx(stats.norm.logpdf(0.5, 0, sd))

    check_closures(1.5, 2.5)
    assert count_compilations(lambda: check_closures(3.5, 4.5, 1.5, 5.5)) == 0
    gc.collect()
    assert not any(reference() for reference in references[1:])


def test_pickled_model_has_same_density_and_fingerprint():
    model = pickle.loads(pickle.dumps(build_model()))
    assert model.free_log_prior(np.array([0.5])) == pytest.approx(stats.norm.logpdf(0.5))
    assert model.compute_fingerprint() == build_model().compute_fingerprint()


def test_gradient_reaches_a_value_assigned_after_construction(set_sd):
    model = build_model()

    def compute_log_prior(sd):
        SETTINGS.sd = sd
        return evaluate_log_prior(model)

    assert jax.grad(compute_log_prior)(1.0) == pytest.approx(0.5**2 - 1)


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_typed_and_raw_keys_of_any_implementation_become_one_threefry_key(implementation):
    @entry_point
    def get_key_data(key):
        assert jax.random.key_impl(key) == "threefry2x32"
        return jax.random.key_data(key)

    expected = get_key_data(jax.random.key(1, impl=implementation))
    with jax.default_prng_impl(implementation):
        np.testing.assert_array_equal(get_key_data(jax.random.PRNGKey(1)), expected)
        assert (get_key_data(jax.random.PRNGKey(2)) != expected).all()


def test_gibbs_samplers_share_code_only_if_conditionals_read_equal_values(set_sd):
    model, samplers = build_model(), []

    def conditional(state, y):
        return dist.Normal(0.0, SETTINGS.sd)

    for sd in (1.0, 1.0, 3.0):
        set_sd(sd)
        samplers.append(bj.gibbs.sampler(model, [bj.gibbs.block("mean", conditional)]))
    first, same, other = map(jax.tree.structure, samplers)
    assert first == same != other


# Last, because it clears JAX's caches.
def test_executable_count_is_bounded_for_models_of_different_structure(monkeypatch):
    client = jax.devices()[0].client
    jax.clear_caches()
    initial_count = len(client.live_executables())
    monkeypatch.setattr(shared_programs, "MAX_EXECUTABLES", 2)
    monkeypatch.setattr(shared_programs, "_retained_executable_count", initial_count)
    for row_count in range(1, 7):
        evaluate_log_prior(build_model().with_data(np.ones(row_count)))
        assert 0 < len(client.live_executables()) - initial_count <= 3
