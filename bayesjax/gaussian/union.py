"""Boxes of probability near 1, from the probability of the union of the half-spaces outside them.

A draw is conditioned on one half-space, and its weight is divided among all half-spaces that contain it.
The weights are bounded, so the relative error of 1 - P does not grow as it shrinks.

Reference: Owen, Maximov and Chertkov (2019), Importance sampling the union of rare events with an
application to power systems analysis, Electronic Journal of Statistics 13.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from scipy.special import ndtri

from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.box import MAX_BOUND, Box
from bayesjax.gaussian.fallback import detach
from bayesjax.gaussian.integration import extend_integral, get_draw_limit
from bayesjax.gaussian.results import (
    IntegrationMethod,
    SelectedResult,
    build_deterministic_result,
)
from bayesjax.gaussian.weighted import UNSAMPLED_DRAW_COUNT, WORK_BUDGET, WeightedSampler, sample_weighted
from bayesjax.numerics import sobol, truncated_normal
from bayesjax.numerics.control import is_concrete, run_if
from bayesjax.numerics.derivatives import keep_derivative
from bayesjax.numerics.normal import log_ndtr
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.sobol import NUM_REPLICATES
from bayesjax.numerics.types import PyTree, Real
from bayesjax.numerics.weights import WeightAccumulator, log_sum_exp, normalize

# The largest 1 - P for which the complement is integrated, and the bound with that tail probability.
_MAX_COMPLEMENT = 0.2
MIN_THRESHOLD = -ndtri(_MAX_COMPLEMENT)
# The tail probability beyond this bound underflows.
MAX_THRESHOLD = 40.0
# The relative error sought in 1 - P, and the limit on work for it beyond what `tol` requires of P.
_COMPLEMENT_TOL = 0.003
_REFINEMENT_BUDGET = WORK_BUDGET / 16
_GRADIENT_BATCH_COUNT = 4


@frozen
class UnionSampler(WeightedSampler):
    """Weighted draws outside a `Box`, in its standardised coordinates."""

    correlation: Array
    root: Array
    thresholds: Array
    """The half-spaces are ``-z > thresholds[0]`` and, if there is a second row, ``z > thresholds[1]``."""
    is_continuous: bool = static(default=False)
    """Whether weights are divided in proportion to the excess over each threshold, which makes them
    differentiable. Equal division has the lower variance."""

    has_bounded_weights = True

    @staticmethod
    def from_box(box: Box, *, is_continuous: bool = False) -> UnionSampler:
        """The sampler for the complement of `box`."""
        thresholds = jnp.minimum(jnp.stack(list_thresholds(box)), MAX_THRESHOLD)
        return UnionSampler(box.correlation, jnp.linalg.cholesky(box.correlation), thresholds, is_continuous)

    @property
    def dim(self) -> int:
        return len(self.root) + 2

    @property
    def cost(self) -> float:
        return 100 + self.dim * (15 + self.dim / 25)

    def compute_unsampled_error(self, draw_count: Array, log_mean: Array) -> Array:
        # The largest possible weight is the sum of the tail probabilities.
        max_weight = jnp.exp(log_sum_exp(log_ndtr(-self.thresholds)) - log_mean)
        return UNSAMPLED_DRAW_COUNT * max_weight / draw_count

    def draw(self, uniforms: Array, seed: Array | None = None) -> tuple[Array, Array]:
        thresholds, signs = self.thresholds.ravel(), np.array([-1, 1])[: len(self.thresholds)]
        log_tails = log_ndtr(-thresholds)
        # A derivative is required in every bound, so improbable half-spaces are then drawn more often.
        probabilities = normalize(lax.stop_gradient(log_tails) / (2 if self.is_continuous else 1))
        cumulative = jnp.cumsum(probabilities)
        # An antithetic pair has the same half-space.
        levels = jnp.abs(2 * uniforms[:, 0] - 1) * cumulative[-1]
        index = jnp.searchsorted(cumulative, levels, method="compare_all")
        side, coordinate = jnp.divmod(index, len(self.root))

        tail_value = truncated_normal.quantile(uniforms[:, 1], thresholds[index])
        values = math.sqrt(2) * lax.erf_inv(2 * uniforms[:, 2:] - 1) @ self.root.T
        shift = (2 * side - 1) * tail_value - jnp.take_along_axis(values, coordinate[:, None], 1)[:, 0]
        values += shift[:, None] * self.correlation[coordinate]

        excess = (signs[:, None] * values[:, None] - self.thresholds).reshape(len(values), -1)
        excess = jnp.where((excess > 0) & (jnp.arange(len(thresholds)) != index[:, None]), excess, 0)
        if self.is_continuous:
            excess /= jnp.maximum(tail_value - thresholds[index], 1e-6)[:, None]
        overlap = jnp.sum(excess if self.is_continuous else excess > 0, 1, dtype=excess.dtype)
        return values, log_tails[index] - jnp.log(probabilities[index]) - jnp.log1p(overlap)


def prefer_complement(
    key: Array, box: Box, tol: Real, max_draws: int | None, integrate_directly: Callable[[], SelectedResult]
) -> SelectedResult:
    """Return the probability of `box` from its complement if it is near 1, else ``integrate_directly()``."""
    fixed = detach(box)
    if is_concrete(fixed) and not has_rare_exits(jax.device_get(fixed)):
        return integrate_directly()
    complement, is_near_one = _integrate_complement(key, fixed, tol, max_draws)

    def convert() -> SelectedResult:
        result = _convert_complement(key, box, complement, is_near_one, tol)
        return SelectedResult(result, np.int32(IntegrationMethod.UNION))

    if is_concrete(is_near_one):
        return convert() if is_near_one else integrate_directly()
    return lax.cond(is_near_one, convert, integrate_directly)


def has_rare_exits(box: Box) -> Array:
    """Whether each half-space outside the box is improbable, which is necessary for P to be near 1."""
    is_rare = (-box.lower > MIN_THRESHOLD).all()
    return is_rare if box.upper is None else is_rare & (box.upper > MIN_THRESHOLD).all()


def list_thresholds(box: Box) -> list[Array]:
    """The signed distance from the mean to each lower bound and, if there are any, each upper bound."""
    return [-box.lower] if box.upper is None else [-box.lower, box.upper]


class _ComplementState(NamedTuple):
    """The estimate of 1 - P so far."""

    result: MethodResult
    accumulator: WeightAccumulator
    is_near_one: Array


@jax.jit
def _integrate_complement(
    key: Array, box: Box, tol: Real, max_draws: int | None
) -> tuple[MethodResult, Array]:
    """The integral for 1 - P, and whether P is near 1. If it is not, at most one batch is drawn."""
    sampler = UnionSampler.from_box(box)
    limit = get_draw_limit(sampler, max_draws)
    # The stages are a pilot, the default relative precision of 1 - P, and `tol` for P.
    limits = jnp.array([0, jnp.minimum(limit, int(_REFINEMENT_BUDGET / sampler.cost)), limit])

    def run_stage(stage: Array, state: _ComplementState) -> _ComplementState:
        odds = jnp.expm1(-state.result.log_z)
        stage_tol = jnp.where(stage == 2, 0.99 * tol * odds, jnp.maximum(tol, _COMPLEMENT_TOL))
        stage_limit = jnp.where(state.is_near_one, limits[stage], -1)
        result, accumulator = extend_integral(key, sampler, stage_tol, stage_limit, state.accumulator)
        is_rare = (stage > 0) | (result.log_z < math.log(_MAX_COMPLEMENT))
        return _ComplementState(result, accumulator, state.is_near_one & is_rare)

    dtype = sampler.root.dtype
    is_candidate = has_rare_exits(box) & jnp.isfinite(sampler.root).all()
    start = _ComplementState(
        build_deterministic_result(0.0), WeightAccumulator.empty(NUM_REPLICATES), is_candidate
    )
    result, _, is_near_one = lax.fori_loop(0, 3, run_stage, start)
    # The sensitivity of log(1 - P) to relative errors in the bounds and in the correlations.
    threshold = jnp.min(sampler.thresholds)
    rounding = 2 * jnp.finfo(dtype).eps * threshold * (threshold + 1 / jnp.min(jnp.diagonal(sampler.root)))
    return result._replace(stderr=jnp.hypot(result.stderr, rounding)), is_near_one


@jax.jit
def _convert_complement(
    key: Array, box: Box, complement: MethodResult, is_near_one: Array, tol: Real
) -> MethodResult:
    """The integral for P, differentiable in `box`, from that for 1 - P."""
    complement = lax.stop_gradient(complement)
    log_complement = _attach_gradient(complement.log_z, box, sobol.derive_seed(key, 1), is_near_one)
    stderr = complement.stderr / jnp.expm1(-complement.log_z)
    status = get_first_failure(
        (complement.status == Status.NAN_DENSITY, Status.NAN_DENSITY), (stderr > tol, Status.IMPRECISE)
    )
    return complement._replace(log_z=jnp.log1p(-jnp.exp(log_complement)), stderr=stderr, status=status)


@jax.custom_jvp
def _attach_gradient(log_complement: Array, box: Box, seed: Array, is_near_one: Array) -> Array:
    return log_complement


@_attach_gradient.defjvp
def _differentiate_complement(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    _, box, seed, is_near_one = primals
    fixed = lax.stop_gradient(box)

    def draw_outside(box: Box) -> tuple[Array, Array]:
        sampler = UnionSampler.from_box(box, is_continuous=True)
        return sample_weighted(seed, sampler, _GRADIENT_BATCH_COUNT * NUM_REPLICATES * sampler.batch_size)

    compute_gradient = jax.grad(lambda box: log_sum_exp(draw_outside(box)[1]))
    gradient = run_if(is_near_one, lambda _: compute_gradient(fixed), jax.tree.map(jnp.zeros_like, fixed))
    # The weights have only one derivative. Higher ones come from the likelihood ratio, which is noisier.
    score = jax.grad(_reweight_draws)(box, fixed, *draw_outside(fixed))
    terms = jax.tree.map(
        lambda first, higher, tangent: jnp.sum((first + keep_derivative(higher)) * tangent),
        gradient,
        score,
        tangents[1],
    )
    return _attach_gradient(*primals), jax.tree.reduce(jnp.add, terms)


def _reweight_draws(box: Box, fixed: Box, values: Array, log_weights: Array) -> Array:
    """``log(1 - P)`` of `box` up to a constant, from draws outside `fixed` that move with its bounds."""
    shift, stretch = box.lower - fixed.lower, jnp.ones(box.dim)
    if box.upper is not None and fixed.upper is not None:
        has_lower, has_upper = fixed.lower > -MAX_BOUND, fixed.upper < MAX_BOUND
        stretch = jnp.where(has_lower & has_upper, (box.upper - box.lower) / (fixed.upper - fixed.lower), 1)
        shift = jnp.where(has_lower, shift + (1 - stretch) * fixed.lower, box.upper - fixed.upper)
    root = jnp.linalg.cholesky(box.correlation)
    whitened = solve_triangular(root, (stretch * values + shift).T, lower=True)
    log_densities = jnp.sum(jnp.log(stretch / jnp.diagonal(root))) - jnp.sum(whitened**2, 0) / 2
    return log_sum_exp(log_weights + keep_derivative(log_densities))
