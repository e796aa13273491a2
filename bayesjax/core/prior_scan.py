"""The scan of a model's prior for its location and scale, and the checks that every estimator starts with."""

import contextlib
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.broadcast_checks import check_broadcasting
from bayesjax.core.index_checks import check_indices
from bayesjax.core.inputs import check_key
from bayesjax.core.model import Model
from bayesjax.core.prior_mass import (
    PriorMass,
    describe_rejected_mass,
    detect_wrong_mass_in_trace,
    estimate_prior_mass,
    mark_declared_improper,
)
from bayesjax.core.prior_program import PriorProgram
from bayesjax.core.prior_tables import CELL_WIDTHS, GRID, tabulate_prior
from bayesjax.numerics import sobol
from bayesjax.numerics.control import (
    call_without_gradient,
    copy_to_host,
    get_array_module,
    is_tracing,
    run_while,
)
from bayesjax.numerics.offsets import make_distinct_offsets
from bayesjax.numerics.precision import full_precision
from bayesjax.numerics.types import Integer, NumericArray
from bayesjax.numerics.weights import normalize

# A hierarchy of scalar effects of this size needs about 3 GB of memory.
MAX_DIM = 50_000
_MAX_LOG_SCALE = 32


class PriorScan(NamedTuple):
    """The prior along each unconstrained axis."""

    centre: Array
    scale: Array
    improper: NumericArray
    """Coordinates whose prior has undeclared infinite mass. `check_prior` marks all if the mass is not 1."""

    def sample_initial_points(self, key: Array, model: Model, count: int) -> Array:
        """Return starting points at the prior's scale or less, half from `sample_prior` if there is one."""
        noise = sobol.normal(key, count, model.dim, num_replicates=1)[0]
        # A vague prior's own scale is far out in the likelihood's tail, so some starts stay near the centre.
        scale_multipliers = np.resize([1.0, 1.0, 0.3, 1.0, 1.0, 1.0, 0.03, 0.3], count)[:, None]
        points = self.centre + scale_multipliers * self.scale * noise
        if model.sample_prior is None:
            return points
        draws = sample_free_prior(jax.random.wrap_key_data(sobol.derive_seed(key, 1)), model, count)
        is_usable = (np.arange(count) % 4 < 2)[:, None] & (jnp.abs(draws - self.centre) < 10 * self.scale)
        return jnp.where(is_usable, draws, points)

    def get_test_points(self) -> Array:
        """Return three generic points, at which to test a property of the density."""
        return self.centre + np.outer(
            [0.02, -0.3, 0.9], make_distinct_offsets(len(self.centre))
        ) * np.minimum(self.scale, 1)


def sample_free_prior(key: Array, model: Model, count: int) -> Array:
    """Return unconstrained draws from `model.sample_prior`."""
    sample_prior = model.sample_prior
    if sample_prior is None:
        raise ValueError("model has no sample_prior; pass one to Model, or build it with Model.from_priors")

    def draw_point(key: Array) -> Array:
        params = sample_prior(key, model.data)
        for name, support in model.params.items():
            if not isinstance(params, dict) or name not in params or jnp.shape(params[name]) != support.shape:
                raise ValueError(f"sample_prior must return a dict with {name!r} of shape {support.shape}")
        return model.unconstrain(params)

    return jax.vmap(draw_point)(jax.random.split(key, count))


def check_model(key: object, model: object, *, requires_unit_mass: bool = True) -> PriorScan:
    """Scan the prior, and reject a bad key, a malformed density or a prior whose mass is not 1.

    In a trace an invalid prior or index sets `improper` of the result, which estimators turn into a status.
    """
    check_key(key)
    if not isinstance(model, Model):
        raise ValueError(f"model must be a bayesjax Model; got {type(model).__name__}")
    if model.dim > MAX_DIM:
        raise ValueError(
            f"model has {model.dim} free coordinates, and the maximum is {MAX_DIM}. Integrate some "
            "out; for a probit or tobit, bj.sun takes any number of coefficients"
        )
    try:
        model.footprint  # noqa: B018 (traces the density)
    except (TypeError, IndexError, KeyError, ValueError) as error:
        raise ValueError(
            f"log_prior or log_likelihood failed on params of the shapes in {model!r} and its data. "
            f"{type(error).__name__}: {error}"
        ) from error
    check_broadcasting(model)
    has_invalid_index = check_indices(model)
    scan = check_prior(model, requires_unit_mass=requires_unit_mass)
    if is_tracing() or not scan.improper.any():
        return scan._replace(improper=scan.improper | has_invalid_index)
    if (mass := compute_prior_mass(model)).is_rejected and requires_unit_mass and not model.normalize_prior:
        raise ValueError(describe_rejected_mass(model, mass))
    names = [name for name, columns in model.slices.items() if scan.improper[columns].any()]
    raise ValueError(
        f"The prior of {', '.join(map(repr, names))} is improper, so the evidence has an arbitrary "
        f"constant. Give a proper log_prior, or declare improper={(*model.improper, *names)} if every model "
        "that you compare shares it."
    )


def check_prior(model: Model, *, requires_unit_mass: bool = True) -> PriorScan:
    """Like `scan_prior`, with the check of the prior's mass in `improper`. It never raises.

    The work is cached for each prior, and done at trace time unless the prior reads a traced array.
    """
    requires_unit_mass = requires_unit_mass and not model.normalize_prior
    checked = _check_concrete_prior(model)
    if checked is None:
        return call_without_gradient(_check_traced_prior, model, requires_unit_mass=requires_unit_mass)
    scan, mass = checked
    is_invalid = np.isin(np.arange(model.dim), mass.improper_indices)
    if mass.log_mass.stderr == np.inf and not is_invalid.any():
        is_invalid = np.asarray(scan.improper)
    is_invalid = is_invalid | (mass.is_rejected and requires_unit_mass)
    real = jnp.result_type(float)
    return PriorScan(scan.centre.astype(real), scan.scale.astype(real), is_invalid)


def compute_prior_mass(model: Model) -> PriorMass:
    """Return the cached estimate of the prior's mass. It is unknown if the prior reads a traced array."""
    checked = _check_concrete_prior(model)
    return PriorMass() if checked is None else checked[1]


def scan_prior(model: Model) -> PriorScan:
    """Scan the prior along each axis, without the check of its mass."""
    program = None if is_tracing() else PriorProgram.from_model(model)
    return (_scan_axes(model) if program is None else _scan_program(program)).scan


def _check_concrete_prior(model: Model) -> tuple[PriorScan, PriorMass] | None:
    """Scan and integrate the prior in float64, or return None if it cannot be evaluated now."""
    if jax.default_backend() == "tpu":
        return None
    # A function that was traced in float32 with its constants as arguments rejects float64.
    errors = (ValueError, TypeError) if jnp.result_type(float) != np.float64 else ()
    program = None
    with jax.core.eval_context() if is_tracing() else contextlib.nullcontext(), full_precision(float64=True):
        with contextlib.suppress(*errors):
            program = PriorProgram.from_model(model)
        if program is None:
            return None
        _, _, scan, is_linear = _scan_program(program)
        if model.prior_is_normalized:
            return scan, PriorMass()
        if "mass" not in program.cache:
            centre = np.where(is_linear, scan.centre, np.clip(scan.centre, -3, 3))
            start = centre + 0.3 * np.where(is_linear, scan.scale, 1) * make_distinct_offsets(model.dim)
            program.cache["mass"] = estimate_prior_mass(program, start, np.asarray(scan.scale))
        return scan, cast(PriorMass, program.cache["mass"])


def _check_traced_prior(model: Model, *, requires_unit_mass: bool) -> PriorScan:
    scan = _scan_axes(model).scan
    if model.prior_is_normalized or model.improper or not requires_unit_mass:
        return scan
    has_wrong_mass = detect_wrong_mass_in_trace(model, scan.centre, scan.scale)
    return copy_to_host(scan._replace(improper=scan.improper | has_wrong_mass))


class _ScanState(NamedTuple):
    pass_count: Integer
    origin: NumericArray
    scan: PriorScan
    is_linear: NumericArray


def _scan_program(program: PriorProgram) -> _ScanState:
    if "scan" not in program.cache:
        program.cache["scan"] = _scan_axes(program)
    return cast(_ScanState, program.cache["scan"])


def _scan_axes(prior: Model | PriorProgram) -> _ScanState:
    """Scan each axis on a geometric grid: through the origin, then through a typical point.

    At the origin all effects equal their mean, where the density of their scale is unbounded.
    """
    xp, real = get_array_module(), jnp.result_type(float)
    model = prior.model if isinstance(prior, PriorProgram) else prior
    is_exempt = mark_declared_improper(model) | model.prior_is_normalized

    def scan_once(state: _ScanState) -> _ScanState:
        table = tabulate_prior(prior, state.origin)
        is_linear, is_improper = table.is_linear, table.mark_improper()
        is_in_range = is_linear[:, None] | (np.abs(GRID) <= _MAX_LOG_SCALE)
        values = xp.where(is_in_range, table.values[:, : len(GRID)], -xp.inf)
        # The fourth power locates the peak. The mean of a vague prior may be anywhere.
        centre = normalize(4 * values + np.log(CELL_WIDTHS)) @ GRID
        log_distances = xp.log(xp.abs(GRID - centre[:, None]) + CELL_WIDTHS / 8)
        scale = 2 * xp.exp(xp.sum(normalize(values + np.log(CELL_WIDTHS)) * log_distances, 1))
        is_known = xp.isfinite(scale) & ~is_improper
        centre = xp.where(is_known, centre, 0.0)
        scale = xp.where(is_known, xp.where(is_linear, scale, xp.clip(scale, 1.0, 3.0)), 3.0)
        offsets = make_distinct_offsets(model.dim)
        typical_point = xp.where(is_linear, centre + scale * offsets, offsets / 8)
        scan = PriorScan(centre.astype(real), scale.astype(real), is_improper & ~is_exempt)
        return _ScanState(state.pass_count + 1, typical_point.astype(real), scan, is_linear)

    zeros = xp.zeros(model.dim, real)
    with np.errstate(all="ignore"):
        initial = _ScanState(0, zeros, PriorScan(zeros, zeros, zeros > 0), zeros > 0)
        return run_while(lambda state: state.pass_count < 2, scan_once, initial)
