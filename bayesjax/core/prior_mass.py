"""The total mass of a model's prior, which shifts log Z by its log unless it is 1."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from numpyro.distributions import constraints

from bayesjax.core import prior_gradients
from bayesjax.core.model import Model
from bayesjax.core.prior_extrapolation import evaluate_clipped_prior
from bayesjax.core.prior_marginal import marginalize_effects
from bayesjax.core.prior_program import PriorProgram, find_mixture_kinds
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import run_if
from bayesjax.numerics.integration.factorization import Settings, integrate
from bayesjax.numerics.integration.integrand import Budget, DivergenceError, Integrand, LogIntegral
from bayesjax.numerics.integration.quadrature import integrate_intervals
from bayesjax.numerics.offsets import make_distinct_offsets

LOG_MASS_TOLERANCE = 0.005
"""The largest accepted ``abs(log(mass))``, beyond the error of its estimate: half of the default `tol`."""

# The general integration takes time and memory quadratic in the dimension.
_MAX_GENERAL_DIM = 12_000
_BUDGET_ELEMENTS = 2**28
# The least work of an evaluation, for the overhead of NumPy.
_MIN_COST = 192
_SAMPLING_TOLERANCE = 0.01
_EXTRA_NODE_COUNT = 2**15
_START_CANDIDATE_COUNT = 256


class PriorMass(NamedTuple):
    """The log mass, and the indices of the unconstrained coordinates in which the mass is infinite."""

    log_mass: LogIntegral = LogIntegral()
    improper_indices: tuple[int, ...] = ()
    is_too_large: bool = False
    """Whether the dimension prevented the check."""

    @property
    def is_rejected(self) -> bool:
        """Whether the bounds of the mass exclude 1, or the prior is too large to check."""
        lower, upper = self.log_mass.lower, self.log_mass.upper
        return bool(self.is_too_large or lower > LOG_MASS_TOLERANCE or upper < -LOG_MASS_TOLERANCE)


def needs_normalization(model: Model) -> bool:
    """Whether estimates must be divided by the prior's mass."""
    return model.normalize_prior and not model.prior_is_normalized


def estimate_prior_mass(program: PriorProgram, start: np.ndarray, scale: np.ndarray) -> PriorMass:
    """Integrate the prior in float64, from a generic unconstrained point `start` and the prior's `scale`."""
    try:
        with np.errstate(all="ignore"):
            if (log_mass := _integrate_marginal(program, start, scale)).stderr < np.inf:
                return PriorMass(log_mass)
            if program.model.dim > _MAX_GENERAL_DIM:
                return PriorMass(is_too_large=True)
            log_mass = _integrate_prior(program, start, scale, 0)
            if log_mass.upper >= -LOG_MASS_TOLERANCE:
                return PriorMass(log_mass)
            # The missing mass may lie in a narrow region between the nodes, so search with many more.
            if "multivariate" in (kinds := find_mixture_kinds(program.model)):
                return PriorMass(log_mass._replace(stderr=np.inf, upper=np.inf))
            refined = _integrate_prior(program, start, scale, _EXTRA_NODE_COUNT)
            return PriorMass(refined if kinds or refined.stderr < np.inf else log_mass)
    except DivergenceError as error:
        return PriorMass(improper_indices=tuple(error.indices.tolist()))


def describe_rejected_mass(model: Model, mass: PriorMass) -> str:
    """Return the error message for a prior whose `mass` is rejected."""
    if mass.is_too_large:
        return (
            f"model has {model.dim} free coordinates. Above {_MAX_GENERAL_DIM}, the mass of log_prior can be "
            "checked only if its effects are independent and normal given a few hyperparameters. Build the "
            "model with from_numpyro or from_pymc, or pass prior_is_normalized=True if the mass is 1."
        )
    log_mass = mass.log_mass
    if log_mass.stderr < np.inf:
        with np.errstate(over="ignore"):
            amount = f"{np.exp(log_mass.value):.4g} (log mass {log_mass.value:.4f} +- {log_mass.stderr:.1g})"
    else:
        amount = f"at least exp({log_mass.lower:.3g}), and may be improper"
    condition = f", given {', '.join(map(repr, model.improper))}," if model.improper else ""
    return (
        f"The prior{condition} is not normalized: its mass is {amount}, and log Z would be wrong by the log "
        "mass. Add the missing constant to log_prior (log 2 for a half-normal, log k! for k ordered values, "
        "-log(high - low) for a flat prior, or a Jacobian), or pass normalize_prior=True to divide by it."
    )


@jax.jit
def detect_wrong_mass_in_trace(model: Model, centre: Array, scale: Array) -> Array:
    """Return whether a prior that reads traced values is a product of marginals whose mass is not 1."""
    may_be_product = not prior_gradients.should_use_gradients(model) or jnp.all(
        prior_gradients.select_independent_coordinates(model, np.ones(model.dim, bool))
    )
    return run_if(
        may_be_product, lambda _: _detect_wrong_product_mass(model, centre, scale), jnp.array(False)
    )


def _detect_wrong_product_mass(model: Model, centre: Array, scale: Array) -> Array:
    """Apply one fixed quadrature along each axis, which adds one evaluation of the prior to the program."""
    steps = np.sinh(np.sinh(np.linspace(-3.2, 3.2, 257)))
    nodes = centre[:, None] + scale[:, None] * steps / 2
    # Each row of the test points takes a random node for every coordinate.
    base_index, test_indices = 131, np.random.default_rng(0).integers(64, 193, (model.dim, len(steps)))
    # The scanned scale of an effect can be far too small, so other rows take nodes from the whole range.
    is_wide = np.arange(len(steps)) % 2 == 1
    test_indices[:, is_wide] = np.random.default_rng(1).integers(0, len(steps), (model.dim, is_wide.sum()))
    test_points, base = jnp.take_along_axis(nodes, test_indices, 1).T, nodes[:, base_index]

    def evaluate_point(point: Array) -> tuple[Array, Array]:
        clipped = evaluate_clipped_prior(model, point)
        return clipped.log_prior, jnp.any(clipped.point != point)

    def evaluate_axis(axis: Array) -> tuple[Array, Array]:
        line = jnp.where(np.arange(model.dim) == axis, nodes[axis][:, None], base)
        return chunked_map(evaluate_point, jnp.where(axis == model.dim, test_points, line), model.dim)

    table, is_clipped = chunked_map(evaluate_axis, jnp.arange(model.dim + 1), len(steps) * model.dim)
    base_value = table[0, base_index]
    values, joint = table[:-1] - base_value, table[-1] - base_value
    terms = jnp.take_along_axis(values, test_indices, 1)
    rounding = 4 * jnp.finfo(table.dtype).eps * (model.dim * jnp.abs(base_value) + jnp.abs(terms).sum(0))
    is_product = jnp.all(
        (is_wide & ~jnp.isfinite(joint - terms.sum(0)))
        | (joint == terms.sum(0))
        | (jnp.abs(joint - terms.sum(0)) < 1e-3 + jnp.nan_to_num(rounding, posinf=0))
    )

    values = jnp.where(values < np.inf, values, -np.inf)
    peak = values.max(1)
    edge_density = jnp.exp(jnp.where(is_clipped[:-1], values, -np.inf).max(1) - peak)
    values = jnp.where(is_clipped[:-1], -np.inf, values - peak[:, None])
    mass, error = (part.sum(1) for part in integrate_intervals(nodes, values))
    end_mass = jnp.sum(jnp.exp(values[:, [0, -1]]), 1) * (nodes[:, -1] - centre)
    log_mass = base_value + jnp.sum(peak + jnp.log(mass))
    margin = LOG_MASS_TOLERANCE + 3 * jnp.sum((error + 10 * end_mass) / mass) + rounding.min()
    # Missing mass may lie beyond the representable range, or in a narrow mixture component.
    is_complete = jnp.all(edge_density < 1e-4 * mass) & (not find_mixture_kinds(model))
    return is_product & ((log_mass > margin) | ((log_mass < -margin) & is_complete))


def _build_integrand(program: PriorProgram) -> Integrand:
    dim, cost = program.model.dim, max(program.cost, _MIN_COST)
    # A product prior of any size is within the budget.
    budget = Budget(_BUDGET_ELEMENTS + 400 * dim * cost)

    def evaluate(points: np.ndarray) -> np.ndarray:
        budget.remaining -= len(points) * cost
        return program.evaluate(points)[0]

    return Integrand(evaluate, np.arange(dim), cost, budget)


def _integrate_marginal(program: PriorProgram, start: np.ndarray, scale: np.ndarray) -> LogIntegral:
    """Integrate a large prior whose effects are independent and normal. Any other has an unknown mass."""
    model = program.model
    if not prior_gradients.should_use_gradients(model) or find_mixture_kinds(model):
        return LogIntegral()
    integrand, settings = _build_integrand(program), Settings(np.random.default_rng(0), _SAMPLING_TOLERANCE)
    _check_common_shifts(model, integrand, start)
    is_candidate = prior_gradients.mark_large_parameters(model) & ~mark_declared_improper(model)
    if (marginal := marginalize_effects(model, integrand, is_candidate, start, scale)) is None:
        return LogIntegral()
    start, scale = start[marginal.indices], scale[marginal.indices]
    if not marginal.dim:
        return LogIntegral.from_error(marginal.function(start[None])[0], marginal.noise)
    # The scan's centre of a real log scale lies deep in the funnel, where rounding hides the marginal.
    starts = np.stack([start, make_distinct_offsets(marginal.dim) / 8])
    start = starts[np.nan_to_num(marginal(starts), nan=-np.inf).argmax()]
    if model.improper:
        return _integrate_conditional(model, marginal, start, scale, settings)
    return integrate(marginal, start, scale, settings)


def _integrate_prior(
    program: PriorProgram, start: np.ndarray, scale: np.ndarray, extra_node_count: int
) -> LogIntegral:
    model, integrand, rng = program.model, _build_integrand(program), np.random.default_rng(0)
    settings = Settings(rng, _SAMPLING_TOLERANCE, extra_node_count)
    start = _find_finite_start(integrand, start, scale, rng)
    _check_common_shifts(model, integrand, start)
    if model.improper:
        return _integrate_conditional(model, integrand, start, scale, settings)
    for symmetric, sorted_start in _symmetrize_ordered(model, integrand, start):
        with contextlib.suppress(DivergenceError):
            result = integrate(symmetric, sorted_start, scale, settings._replace(sampling_tolerance=None))
            if result.stderr < np.inf:
                return result
    return integrate(integrand, start, scale, settings)


def _find_finite_start(
    integrand: Integrand, start: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `start`, or a candidate of positive density if `log_prior` is -inf there."""
    if np.isfinite(integrand(start)):
        return start
    noise = rng.normal(size=(_START_CANDIDATE_COUNT, integrand.dim))
    # Sign and order constraints hold for few random points.
    shapes = [noise, np.abs(noise), -np.abs(noise), np.sort(noise), -np.sort(noise), np.sort(np.abs(noise))]
    multipliers = np.resize([1.0, 0.1, 0.3, 10.0], len(noise))[:, None]
    for shape in shapes:
        for candidates in (start + scale * multipliers * shape, multipliers * shape):
            values = np.nan_to_num(integrand(candidates), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
            if values.max() > -np.inf:
                return candidates[values.argmax()]
    return start


def _check_common_shifts(model: Model, integrand: Integrand, start: np.ndarray) -> None:
    """Raise if the prior is invariant to a common shift of a real array, as that of a random walk is."""
    groups = [
        integrand.indices[model.slices[name]].reshape(support.shape)
        for name, support in model.params.items()
        if support.is_real and support.size > 1 and name not in model.improper
    ]
    groups += [part for group in groups if group.ndim > 1 for part in (group[0], group[..., 0])]
    # A dyadic base keeps the differences exact after the shift.
    base, shifts = np.round(start * 2**8) / 2**8, np.array([0, 2.0**44, -(2.0**44)])[:, None]
    for group in groups:
        value, *shifted = integrand(base + shifts * np.isin(integrand.indices, group))
        if abs(value) < 1e7 and np.max(shifted) > value - 1e-6:
            raise DivergenceError(group.ravel())


def _integrate_conditional(
    model: Model, integrand: Integrand, start: np.ndarray, scale: np.ndarray, settings: Settings
) -> LogIntegral:
    """Return the mass of the proper parameters, if the declared improper prior is flat or a power.

    Such a prior is taken to have no constant of its own, so its log is 0 at the unconstrained origin.
    """
    is_declared = mark_declared_improper(model)[integrand.indices]
    columns = np.flatnonzero(~is_declared)
    if not columns.size:
        return LogIntegral()
    direction = 0.6 + 0.3 * np.sin(np.arange(integrand.dim))

    def integrate_at(distance: float) -> LogIntegral:
        base = np.where(is_declared, distance * direction, start)
        return integrate(integrand.restrict(base, columns), start[columns], scale[columns], settings)

    supports = [model.params[name] for name in model.improper]
    first = integrate_at(1.0)
    if first.stderr == np.inf or not all(
        s.is_real or isinstance(s.constraint, type(constraints.positive)) for s in supports
    ):
        return LogIntegral()
    opposite, second = integrate_at(-1.0), integrate_at(2.0)
    value, error = (first.value + opposite.value) / 2, first.stderr + opposite.stderr + second.stderr
    is_linear = abs(2 * first.value - second.value - value) < 3 * error + 1e-6
    return (
        LogIntegral(value, error, value - 3 * error, value + first.upper - first.value + 3 * error)
        if is_linear and error < np.inf
        else LogIntegral()
    )


def mark_declared_improper(model: Model) -> np.ndarray:
    """Return a mask of the unconstrained coordinates of the parameters in `model.improper`."""
    return np.concatenate([np.full(s.size, name in model.improper) for name, s in model.params.items()])


def _symmetrize_ordered(
    model: Model, integrand: Integrand, start: np.ndarray
) -> Iterator[tuple[Integrand, np.ndarray]]:
    """Yield the prior of the ordered vectors in random order, if there are any, and `start` in those terms.

    It has the same mass, and is a product if the entries have a common prior.
    """
    ordered_types = (
        (type(constraints.ordered_vector), type(constraints.positive_ordered_vector))
        if not all(s.is_real for s in model.params.values())
        else ()
    )
    vectors: list[np.ndarray] = [
        row
        for name, support in model.params.items()
        if isinstance(support.constraint, ordered_types)
        for row in integrand.indices[model.slices[name]].reshape(-1, support.shape[-1])
    ]
    if not vectors:
        return

    def evaluate(points: np.ndarray) -> np.ndarray:
        points, log_factor = points.copy(), np.zeros(len(points))
        for columns in vectors:
            values = np.sort(points[:, columns])
            log_steps = np.log(np.maximum(np.diff(values), 1e-15))
            points[:, columns] = np.hstack([values[:, :1], log_steps])
            # The first value and the steps cannot represent values of very different sizes.
            is_representable = np.abs(values[:, 0]) < 1e6 * (1 + np.abs(values).min(1))
            log_factor -= np.where(is_representable, log_steps.sum(1) + math.lgamma(len(columns) + 1), np.nan)
        return integrand(points) + log_factor

    start = start.copy()
    for columns in vectors:
        start[columns[1:]] = start[columns[0]] + np.cumsum(np.exp(start[columns[1:]]))
    yield dataclasses.replace(integrand, function=evaluate), start
