import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, uniform
from scipy import stats

import bayesjax as bj
from bayesjax.estimators.gradient_rule import compute_gradient_term
from bayesjax.numerics.branch_analysis import find_branching_inputs

GRID = np.linspace(-7, 7, 4096, dtype=np.float32)[:, None]


def compute_log_prior(params, data):
    return norm.logpdf(params["x"], 0, data["sd"])


def compute_mixed_log_likelihood(params, data):
    x, (threshold, height), width = params["x"], data["packed"], data["huber_width"]
    distance = jnp.abs(x - 0.2)
    huber_loss = jnp.where(distance < width, distance**2 / 2, width * (distance - width / 2))
    in_support = uniform.logpdf(data["observations"], -9, 12 + x).sum()

    def advance_state(state, _):
        return state + x, jax.lax.cond(state > data["scan_threshold"], lambda: -0.1, lambda: 0.0)

    return (
        jnp.where(x > threshold, 0, -height)
        + 0.1 * jnp.floor(x / 4 + data["floor_shift"])
        + jax.lax.scan(advance_state, 0.0, length=2)[1].sum()
        - jnp.where(x > data["kink"], x - data["kink"], 0)
        - huber_loss
        + in_support
    )


def test_gradient_is_nan_only_in_values_that_move_a_discontinuity():
    data = {
        "sd": 1.0,
        "packed": np.array([0.3, 1.0]),
        "huber_width": 0.5,
        "observations": np.array([0.0, 2.0]),
        "scan_threshold": -0.4,
        "floor_shift": 0.8,
        "kink": 0.6,
    }
    model = bj.Model({"x": bj.real()}, compute_log_prior, compute_mixed_log_likelihood, data)

    @jax.jit
    def evaluate_grid(data):
        return jax.vmap(model.with_data(data).log_density)(GRID)

    log_weights = evaluate_grid(data)
    # Forward mode, where a product with NaN would reach every column.
    gradient = jax.jacfwd(lambda data: compute_gradient_term(model.with_data(data), GRID, log_weights))(data)
    assert np.isnan([gradient["scan_threshold"], gradient["floor_shift"]]).all()
    assert np.isnan(gradient["packed"]).tolist() == [True, False]
    assert np.isnan(gradient["observations"]).tolist() == [False, True]
    for name, direction in {"sd": 1, "huber_width": 1, "kink": 1, "packed": np.array([0, 1])}.items():
        above, below = (
            jax.nn.logsumexp(evaluate_grid(data | {name: data[name] + step * direction}))
            for step in (0.01, -0.01)
        )
        # At a kink the derivative is a step, whose sum over the grid has an error of up to one spacing.
        assert abs(np.ravel(gradient[name])[-1] - (above - below) / 0.02) < GRID[1, 0] - GRID[0, 0]


def test_bound_of_a_support_has_a_gradient_and_a_threshold_inside_it_has_none():
    def compute_log_z(high, threshold):
        model = bj.Model(
            {"x": bj.interval(0, high)},
            lambda params, data: uniform.logpdf(params["x"], 0, data[0]),
            lambda params, data: jnp.where(params["x"] > data[1], -1.0, 0.0) + norm.logpdf(params["x"]),
            (high, threshold),
        )
        log_weights = jax.lax.stop_gradient(jax.vmap(model.log_density)(2 * GRID))
        return compute_gradient_term(model, 2 * GRID, log_weights)

    outside, inside = jax.jit(jax.vmap(jax.grad(compute_log_z), (None, 0)))(2.0, np.array([-1.0, 1.0]))
    assert outside == pytest.approx(stats.norm.pdf(2) / (stats.norm.cdf(2) - 0.5) - 0.5, abs=1e-4)
    assert np.isnan(inside)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, a, b: jnp.sign(x - a) * b, [1]),
        (lambda x, a, b: (x - b) / jnp.abs(x - b) + jnp.abs(x - a), [2]),
        (lambda x, a, b: jnp.searchsorted(a * jnp.arange(3), x) * b, [1]),
        (lambda x, a, b: jax.lax.scan(lambda c, _: ((c[1], x + a), c[0] > 0), (0.0, 0.0), length=3), [1]),
        (lambda x, a, b: jnp.where(a > 0, x, b) + jnp.where(x > 0, a, b), []),
        (lambda x, a, b: norm.logcdf(x, a) + jnp.logaddexp(x, b) + jax.nn.logsumexp(x * a), []),
    ],
)
def test_branch_analysis_finds_inputs_compared_with_the_parameters(function, expected):
    assert find_branching_inputs(jax.make_jaxpr(function)(1.0, 1.0, 1.0).jaxpr, [1, 2]) == expected
