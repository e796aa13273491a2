"""The integral of a log density, factorised over its independent groups of coordinates.

An independent coordinate needs one quadrature. In a dependent group, the coordinates that are normal or
independent given the others are integrated out, which leaves a marginal density to treat in the same way.
The marginal of a hierarchical prior is the prior of its hyperparameters, so funnels need no sampling.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from bayesjax.numerics.integration import dependence, sampling
from bayesjax.numerics.integration.gaussian import GaussianBlock, find_flat_direction, integrate_gaussian
from bayesjax.numerics.integration.integrand import (
    BudgetExceededError,
    DivergenceError,
    Integrand,
    LogIntegral,
)
from bayesjax.numerics.integration.quadrature import LineIntegrals, integrate_lines

_QUADRATURE_TOLERANCE = 3e-4
_MIN_LINE_TOLERANCE = 1e-6
_EVALUATIONS_PER_LINE = 128
_MAX_RECENTERING_STEPS = 4
_MAX_LOG_DENSITY_DEFICIT = 1e4


class Settings(NamedTuple):
    """The random generator, the standard error at which sampling stops (None forbids sampling), and the
    number of extra quadrature nodes that search for narrow mixture components."""

    rng: np.random.Generator
    sampling_tolerance: float | None
    extra_node_count: int = 0


class _Slices(NamedTuple):
    """The conditional density of each coordinate at `base`."""

    base: np.ndarray
    base_value: float
    integrals: LineIntegrals


class _Neighborhood(NamedTuple):
    """A generic point of high density, the conditional scales there, and test points around it."""

    base: np.ndarray
    scale: np.ndarray
    points: np.ndarray
    is_normal: np.ndarray

    def select(self, columns: np.ndarray) -> _Neighborhood:
        return _Neighborhood(*(field[..., columns] for field in self))


def integrate(integrand: Integrand, base: np.ndarray, scale: np.ndarray, settings: Settings) -> LogIntegral:
    """Estimate the log integral, starting from a generic point `base` and an estimate of the `scale`.

    Raises `DivergenceError` if the integral is infinite. The bounds are infinite if the budget or the
    methods do not suffice.
    """
    try:
        with np.errstate(all="ignore"):
            return _integrate_groups(integrand, base, scale, settings)
    except BudgetExceededError:
        return LogIntegral()


def _integrate_groups(
    integrand: Integrand, base: np.ndarray, scale: np.ndarray, settings: Settings
) -> LogIntegral:
    if not np.isfinite(integrand(base)):
        return LogIntegral()
    slices = _integrate_slices(integrand, base, scale, settings)
    is_dependent = np.zeros(integrand.dim, bool)
    if integrand.dim > 1:
        neighborhood = _build_neighborhood(integrand, slices, settings.rng)
        is_dependent = dependence.find_dependent(integrand, neighborhood.base, neighborhood.points)

    # Each factor is relative to the density at the base, which therefore counts once.
    log_factors = slices.integrals.log_mass[~is_dependent] - slices.base_value
    error = slices.integrals.error[~is_dependent].sum() + integrand.noise * integrand.dim
    result = LogIntegral.from_error(slices.base_value + log_factors.sum(), error)
    if not is_dependent.any():
        return result

    columns = np.flatnonzero(is_dependent)
    integrand, neighborhood = integrand.restrict(slices.base, columns), neighborhood.select(columns)
    base, points = neighborhood.base, neighborhood.points
    base_value = float(integrand(base))
    result = result.multiply(LogIntegral.from_error(base_value - slices.base_value, 0))
    adjacency = dependence.build_interaction_graph(integrand, base, points)
    labels = dependence.label_components(adjacency)
    if labels.max() > 0:
        # Mixed differences at one point miss constraints and kinks.
        is_mislabeled = dependence.find_dependent(integrand, base, points, labels)
        labels = np.unique(np.where(is_mislabeled, -1, labels), return_inverse=True)[1]
    for label in range(labels.max() + 1):
        group = np.flatnonzero(labels == label)
        factor = _integrate_dependent(
            integrand.restrict(base, group),
            neighborhood.select(group),
            adjacency[np.ix_(group, group)],
            settings,
        )
        result = result.multiply(factor).multiply(LogIntegral.from_error(-base_value, 0))
    return result


def _integrate_slices(
    integrand: Integrand, base: np.ndarray, scale: np.ndarray, settings: Settings
) -> _Slices:
    """Integrate along each axis, after moving `base` to where rounding does not hide the other axes."""
    for step in range(_MAX_RECENTERING_STEPS + 1):
        labels, columns, offsets = dependence.group_identical_slices(integrand, base)
        integrand.budget.require(len(columns) * _EVALUATIONS_PER_LINE * integrand.cost)
        integrals = _integrate_axes(integrand, base[None], columns, scale, np.ones(len(columns)), settings)
        integrals = LineIntegrals(*(field[0, labels] for field in integrals))
        integrals = integrals._replace(log_mass=integrals.log_mass + offsets, peak=integrals.peak + offsets)
        slices = _Slices(base, float(integrand(base)), integrals)
        improvement = np.where(slices.integrals.diverges, 0, slices.integrals.peak - slices.base_value)
        is_far = (
            (improvement > _MAX_LOG_DENSITY_DEFICIT)
            & (improvement > 1e-6 * improvement.max())
            & (slices.integrals.error < np.inf)
        )
        if step == _MAX_RECENTERING_STEPS or not is_far.any():
            break
        scale = np.where(is_far, slices.integrals.scale, scale)
        base = _move_base(integrand, slices, is_far, scale, settings.rng)
    if slices.integrals.diverges.any() and abs(slices.base_value) < 1e7:
        raise DivergenceError(integrand.indices[slices.integrals.diverges])
    return slices


def _integrate_axes(
    integrand: Integrand,
    bases: np.ndarray,
    columns: np.ndarray,
    scale: np.ndarray,
    counts: np.ndarray,
    settings: Settings,
) -> LineIntegrals:
    """Integrate ``density ** (1 / counts)`` along `columns` through each row of `bases`."""
    rows, positions = np.divmod(np.arange(len(bases) * len(columns)), len(columns))
    line_columns = columns[positions]

    def evaluate(lines: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        values = integrand.evaluate_changes(bases, rows[lines, None], (line_columns[lines, None], nodes))
        return values / counts[positions[lines], None]

    line_count = max(integrand.dim, counts.sum())
    tolerance = max(_QUADRATURE_TOLERANCE / line_count, _MIN_LINE_TOLERANCE, 10 * integrand.noise)
    max_node_count = int(integrand.budget.remaining / (8 * len(rows) * integrand.cost))
    node_count = min(settings.extra_node_count, max_node_count, 2**20 // len(rows))
    integrals = integrate_lines(
        evaluate, bases[rows, line_columns], scale[line_columns], tolerance, node_count
    )
    return LineIntegrals(*(field.reshape(len(bases), -1) for field in integrals))


def _move_base(
    integrand: Integrand, slices: _Slices, is_moved: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Move coordinates to generic points near their modes: all at once, or else one at a time."""
    target = slices.integrals.mode + 0.3 * scale * rng.uniform(-1, 1, len(scale))
    base, value = slices.base, slices.base_value
    if integrand(candidate := np.where(is_moved, target, base)) > value:
        return candidate
    for column in np.flatnonzero(is_moved):
        candidate = np.where(np.arange(len(base)) == column, target, base)
        if (candidate_value := float(integrand(candidate))) > value:
            base, value = candidate, candidate_value
    return base


def _build_neighborhood(integrand: Integrand, slices: _Slices, rng: np.random.Generator) -> _Neighborhood:
    integrals, base = slices.integrals, slices.base
    scale = np.where(integrals.scale > 0, integrals.scale, 1.0)
    columns = np.arange(integrand.dim)[:, None, None]
    offsets = np.array([0.9, 7.0])[:, None] * (np.arange(4) - 1.4)
    values = integrand.evaluate_changes(
        base[None], np.array(0), (columns, integrals.mode[columns] + scale[columns] * offsets)
    )
    # A narrow mixture component between the nodes changes the mass but not the second difference.
    normal_scale = 0.9 * scale / np.sqrt(values[:, 0, :3] @ [-1, 2, -1])
    is_normal = dependence.is_quadratic(integrand, values).all(1) & (np.abs(normal_scale / scale - 1) < 0.05)

    # A diffuse prior is wide on one side of its mode only. Test points need the narrow side.
    for _ in range(12):
        decrements = integrals.peak[:, None] - values[:, 0, [0, 3]]
        is_too_wide = ~np.all((decrements < 20) | (decrements == np.inf), 1) & (integrals.peak < np.inf)
        if not is_too_wide.any():
            break
        scale = np.where(is_too_wide, scale / 4, scale)
        nodes = integrals.mode[columns] + scale[columns] * offsets[:1]
        values = integrand.evaluate_changes(base[None], np.array(0), (columns, nodes))
    # Test points must also cover the modes if the base is far from them.
    test_scale = np.hypot(scale, np.nan_to_num(integrals.mode - base))
    points = dependence.draw_test_points(
        integrand, rng, base, np.where(np.isfinite(test_scale), test_scale, scale)
    )
    return _Neighborhood(base, scale, points, is_normal)


def _integrate_dependent(
    integrand: Integrand, neighborhood: _Neighborhood, adjacency: np.ndarray, settings: Settings
) -> LogIntegral:
    """Integrate a connected group through a marginal if it has one, and otherwise by sampling."""
    base, scale = neighborhood.base, neighborhood.scale
    normal = _select_normal_block(integrand, neighborhood, adjacency)
    if adjacency[np.ix_(normal, normal)].any():
        block = _build_block(normal, adjacency)
        if np.isnan(value := integrate_gaussian(integrand, block, base[None], scale[normal])[0]):
            if (flat := find_flat_direction(integrand, block, base, scale[normal])).size:
                # A flat common mean shifts its effects too, but only its own prior is improper.
                hubs = np.setdiff1d(flat, _remove_hubs(normal, adjacency))
                raise DivergenceError(integrand.indices[hubs if hubs.size else flat])
        elif len(normal) == integrand.dim:
            return LogIntegral.from_error(value, 1e-5 + integrand.noise * integrand.dim)

    normal = _remove_hubs(normal, adjacency)
    independent = _select_independent_block(integrand, neighborhood, adjacency)
    is_normal = len(normal) >= 0.7 * len(independent) and len(normal) < integrand.dim
    columns = normal if is_normal else independent
    # Removing a few coordinates from a large group would multiply the cost at each step.
    if (integrand.dim - 1) / 3 < len(columns) < integrand.dim:
        retained = np.setdiff1d(np.arange(integrand.dim), columns)
        marginal = _build_marginal(integrand, neighborhood, adjacency, columns, is_normal, settings)
        marginal_settings = settings._replace(extra_node_count=settings.extra_node_count // 16)
        result = integrate(marginal, base[retained], scale[retained], marginal_settings)
        if result.stderr < np.inf:
            return result
    if settings.sampling_tolerance is None:
        return LogIntegral()
    return sampling.integrate_by_sampling(integrand, settings.rng, base, scale, settings.sampling_tolerance)


def _select_normal_block(
    integrand: Integrand, neighborhood: _Neighborhood, adjacency: np.ndarray
) -> np.ndarray:
    """Return coordinates that are jointly normal given the others."""
    columns, points = np.flatnonzero(neighborhood.is_normal), neighborhood.points
    for _ in range(4):
        directions = np.zeros_like(points)
        directions[:, columns] = (np.roll(points, 1, 0) - neighborhood.base)[:, columns]
        lines = points[:, None] + np.array([-3.0, -1, 1, 3])[:, None] * directions[:, None]
        if not columns.size or dependence.is_quadratic(integrand, integrand(lines)).all():
            return columns
        # A coefficient that multiplies the other coordinates is normal alone but not with them.
        columns = np.delete(columns, adjacency[np.ix_(columns, columns)].sum(1).argmax())
    return columns[:0]


def _remove_hubs(columns: np.ndarray, adjacency: np.ndarray) -> np.ndarray:
    """Drop coordinates, such as a common mean, that make the Hessian dense and ill-conditioned."""
    degree = adjacency[np.ix_(columns, columns)].sum(1)
    return columns[degree <= max(1.5 * np.median(degree), len(columns) / 2)] if columns.size else columns


def _select_independent_block(
    integrand: Integrand, neighborhood: _Neighborhood, adjacency: np.ndarray
) -> np.ndarray:
    """Return coordinates that are independent given the others, chosen greedily by increasing degree."""
    is_selected = np.zeros(integrand.dim, bool)
    for column in np.argsort(adjacency.sum(1), kind="stable"):
        is_selected[column] = not (adjacency[column] & is_selected).any()
    columns = np.flatnonzero(is_selected)
    base, _, points, _ = neighborhood.select(columns)
    # Quadrature may miss a support that moves with the other coordinates.
    has_zero_density = (
        integrand(
            np.stack([neighborhood.points, np.where(is_selected, neighborhood.base, neighborhood.points)])
        )
        == -np.inf
    )
    if np.any(has_zero_density[0] != has_zero_density[1]):
        return columns[:0]
    is_dependent = dependence.find_dependent(integrand.restrict(neighborhood.base, columns), base, points)
    is_dependent[-1] = is_dependent[-1] and not is_dependent.all()
    return columns[~is_dependent]


def _build_block(columns: np.ndarray, adjacency: np.ndarray) -> GaussianBlock:
    first, second = np.nonzero(np.triu(adjacency[np.ix_(columns, columns)]))
    return GaussianBlock(columns, np.ones(len(columns)), first, second)


def _build_marginal(
    integrand: Integrand,
    neighborhood: _Neighborhood,
    adjacency: np.ndarray,
    columns: np.ndarray,
    is_normal: bool,
    settings: Settings,
) -> Integrand:
    """Return the log integral over `columns` as a function of the other coordinates."""
    base, scale = neighborhood.base, neighborhood.scale
    retained = np.setdiff1d(np.arange(integrand.dim), columns)
    block = _build_block(columns, adjacency)
    labels = representatives = np.arange(len(columns))
    if not len(block.first):
        # Identically distributed coordinates move together, and cost as much as one.
        labels, representatives, _ = dependence.group_identical_slices(
            integrand.restrict(base, columns), base[columns]
        )
    tied_columns = np.concatenate([retained, columns[representatives]])
    tied_labels = np.empty(integrand.dim, int)
    tied_labels[retained], tied_labels[columns] = np.arange(len(retained)), len(retained) + labels
    tied, tied_scale = integrand.tie(tied_labels, tied_columns), scale[tied_columns]
    block = block._replace(columns=np.arange(len(retained), tied.dim), counts=np.bincount(labels))

    def evaluate(points: np.ndarray) -> np.ndarray:
        bases = np.hstack([points, np.tile(base[columns[representatives]], (len(points), 1))])
        if is_normal:
            return integrate_gaussian(tied, block, bases, tied_scale[block.columns])
        return _integrate_independent(tied, block, bases, tied_scale, settings)

    evaluation_count = 2 * block.evaluation_count if is_normal else _EVALUATIONS_PER_LINE * len(block.columns)
    return dataclasses.replace(
        integrand,
        function=evaluate,
        indices=integrand.indices[retained],
        cost=integrand.cost * evaluation_count,
        noise=integrand.noise * len(columns) + (1e-6 if is_normal else 3e-5),
    )


def _integrate_independent(
    integrand: Integrand, block: GaussianBlock, bases: np.ndarray, scale: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return the log integral over the independent coordinates of `block` at each row of `bases`."""
    base_values = integrand(bases)
    results = np.where(base_values == -np.inf, -np.inf, np.nan)
    # Rounding hides the shape of a conditional density where the log density is huge.
    rows = np.flatnonzero(np.abs(base_values) < (1e9 if len(block.columns) > 1 else np.inf))
    if rows.size:
        settings = settings._replace(extra_node_count=settings.extra_node_count // 16)
        integrals = _integrate_axes(integrand, bases[rows], block.columns, scale, block.counts, settings)
        values = integrals.log_mass @ block.counts - (len(block.columns) - 1) * base_values[rows]
        is_precise = integrals.error @ block.counts < 10 * _QUADRATURE_TOLERANCE
        results[rows] = np.where(is_precise, values, np.nan)
    return results
