"""One contract for every family: a normalised density that agrees with its own draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bayesjax import variational as vi

KEY = jax.random.key(0)
NOISE = stats.qmc.MultivariateNormalQMC(np.zeros(12), rng=0).random(2**14)
MEAN, SCALE = np.array([0.3, -0.2]), np.array([[1.0, 0.0], [0.5, 0.7]])


def build_perturbed_flow():
    rng = np.random.default_rng(0)
    flow = jax.tree.map(
        lambda leaf: leaf + 0.1 * rng.normal(size=leaf.shape),
        jax.device_get(jax.jit(vi.Flow.initial, static_argnums=1)(KEY, 2)),
    )
    return vi.Flow(
        flow.couplings, flow.mixing, 3 * flow.splines, flow.log_tail_scales, vi.Gaussian(MEAN, SCALE)
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: vi.Gaussian(MEAN, np.array([0.5, 2.0])),
        lambda: vi.StudentT(MEAN, SCALE, df=7),
        lambda: vi.LowRankGaussian(MEAN, np.array([0.5, 1.0]), np.array([[1.0], [-0.5]])),
        lambda: vi.Warped(MEAN, SCALE, np.array([0.5, -0.3]), np.array([0.1, 0.15]), 0.5),
        lambda: vi.Mixture.of([vi.Gaussian(MEAN, SCALE), vi.Gaussian(MEAN + 3, SCALE / 2)], [3, 1]),
        lambda: vi.Defensive(vi.Gaussian(MEAN, SCALE), vi.StudentT(-MEAN, SCALE, df=9), 0.3),
        build_perturbed_flow,
    ],
    ids=["gaussian", "student_t", "low_rank", "warped", "mixture", "defensive", "flow"],
)
def test_density_is_normalised_and_matches_draws(build):
    # A grid of sinh(u), which is fine near the origin and reaches 40.
    step = 0.025
    axis = np.sinh(np.arange(-4.4, 4.4, step))
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    cell_areas = step**2 * np.sqrt(1 + grid**2).prod(1)

    @jax.jit
    def evaluate(proposal, grid, noise):
        points, log_probs = jax.vmap(proposal.transform)(noise)
        return points, log_probs, jax.vmap(proposal.log_prob)(jnp.vstack([points, grid]))

    proposal = build()
    noise = NOISE[:, : proposal.noise_dim]
    lowered = evaluate.lower(proposal, grid, noise)
    # An accelerator would round the products otherwise.
    assert all("HIGHEST" in line for line in lowered.as_text().splitlines() if "dot_general" in line)
    points, log_probs, all_log_probs = jax.device_get(lowered.compile()(proposal, grid, noise))
    np.testing.assert_allclose(all_log_probs[: len(points)], log_probs, atol=2e-3, equal_nan=False)
    mass = np.exp(all_log_probs[len(points) :].astype(float)) * cell_areas
    # The rectangle rule is only of second order at a spline's knots.
    assert mass.sum() == pytest.approx(1, abs=0.005)
    for power in (1, 2):
        assert (
            np.abs(mass @ grid**power - np.mean(points**power, 0)) < 4 * np.std(points**power, 0) / 2**7
        ).all()
