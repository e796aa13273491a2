import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm

import bayesjax as bj
from benchmarks import batch, problems

KEY = jax.random.key(0)
MODEL = problems.unit_gaussian(2).model
Y = np.array([1.0, -3.0])
DRAWS = {"theta": np.random.default_rng(0).normal(Y / 2, np.sqrt(0.5), (4, 1000, 2))}


def on(y):
    return MODEL.with_data({"y": y, "shift": 0.0})


def test_every_array_of_a_regression_in_float32():
    model = problems.linear_regression(3, 100).model
    value, gradient = jax.value_and_grad(lambda data: bj.evidence(KEY, model.with_data(data)).log_z)(
        model.data
    )
    with jax.enable_x64(True):
        exact = jax.device_get(jax.grad(batch.compute_conjugate_log_z)(model.data))
    assert value.dtype == np.float32
    for name, truth in exact.items():
        assert np.linalg.norm(gradient[name] - truth) < 0.01 * np.linalg.norm(truth)


def test_hessian_and_jvp_without_jit_compile_once(count_compilations):
    def log_z(y, key=KEY):
        return bj.evidence(key, on(y)).log_z

    np.testing.assert_allclose(jax.hessian(log_z)(Y), -np.eye(2) / 2, atol=0.005)
    assert jax.jvp(log_z, (Y,), (np.ones(2),))[1] == pytest.approx(1, rel=0.01)
    jax.grad(log_z)(Y)
    key = jax.random.key(1)
    assert count_compilations(lambda: jax.grad(log_z)(2 * Y, key)) == 0


def test_inside_scan_and_vmap_with_a_closure():
    def log_z(sd):
        model = bj.Model(
            {"x": bj.real()}, lambda p, _: norm.logpdf(p["x"], 0, sd), lambda p, _: norm.logpdf(3, p["x"])
        )
        return bj.importance_sampling(KEY, model).log_z

    sds = np.array([[0.5, 1.0], [2.0, 10.0]])
    _, slopes = jax.lax.scan(lambda _, row: (None, jax.vmap(jax.grad(log_z))(row)), None, sds)
    np.testing.assert_allclose(slopes, sds * (8 - sds**2) / (1 + sds**2) ** 2, rtol=0.01)


@pytest.mark.parametrize(
    ("estimate", "size"),
    [
        (lambda model: bj.bridge_sampling(KEY, model, DRAWS), 4000),
        (lambda model: bj.reciprocal_importance_sampling(KEY, model, DRAWS), 4000),
        (lambda model: bj.smc(KEY, model), 2000),
        (lambda model: bj.laplace_approximation(KEY, model), 1e8),
    ],
    ids=["bridge", "reciprocal", "smc", "laplace"],
)
def test_each_estimator_gives_the_posterior_mean(estimate, size):
    gradient = jax.grad(lambda y: estimate(on(y)).raw_log_z)(Y)
    np.testing.assert_allclose(gradient, -Y / 2, atol=4 * np.sqrt(0.5 / size))


def observed(params, y):
    return norm.logpdf(y, params["x"]).sum()


def test_a_temperature_and_a_loss(assert_right):
    model = bj.Model({"x": bj.real()}, lambda p, y: norm.logpdf(p["x"]), observed, 3.0)

    def exact(power):
        return (
            norm.logpdf(3, 0, jnp.sqrt(1 + 1 / power))
            + (1 - power) / 2 * np.log(2 * np.pi)
            - jnp.log(power) / 2
        )

    assert_right(bj.evidence(KEY, model.tempered(0.25)), exact(0.25))
    slope = jax.grad(lambda power: bj.evidence(KEY, model.tempered(power)).log_z)(0.25)
    assert slope == pytest.approx(float(jax.grad(exact)(0.25)), rel=0.01)
    by_loss = bj.Model.from_loss({"x": dist.Normal()}, lambda p, y: -observed(p, y), 3.0, rate=0.25)
    assert by_loss.log_density(np.ones(1)) == pytest.approx(
        float(model.tempered(0.25).log_density(np.ones(1)))
    )
    with pytest.raises(ValueError, match="temperature must be positive"):
        model.tempered(0)
