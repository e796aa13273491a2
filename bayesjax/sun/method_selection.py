"""The two parameterizations of a Gaussian times a `CdfFactor`, and the choice between them.

With m latent variables and p coefficients, a draw costs O(m^2) on the orthant of the latent variables, and
O(m p) on the coefficients. The shapes determine which is tried first. The other is the fallback.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.draws import Draws
from bayesjax.core.status import Status, get_first_failure
from bayesjax.gaussian.box import MAX_DIMENSION, Box, check_dimension
from bayesjax.gaussian.chain import TARGET_RELATIVE_ESS, sample_by_chains
from bayesjax.gaussian.fallback import run_fallback_if
from bayesjax.gaussian.integration import integrate_best
from bayesjax.gaussian.probability import integrate_box
from bayesjax.gaussian.results import MAX_BIAS, IntegrationMethod, SelectedResult, build_deterministic_result
from bayesjax.gaussian.selection import Candidate, SamplingTask, Trial, select_sampler
from bayesjax.gaussian.sequential import build_twisted_sampler
from bayesjax.gaussian.tilting import build_tilted_sampler
from bayesjax.gaussian.truncated import sample_exactly, wrap_exact_draws
from bayesjax.gaussian.union import MIN_THRESHOLD, prefer_complement
from bayesjax.gaussian.weighted import WeightedSampler, sample_weighted
from bayesjax.numerics.control import get_array_module, is_concrete, run_if
from bayesjax.numerics.derivatives import keep_derivative
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import Boolean, Integer, Real
from bayesjax.numerics.weights import compute_ess, normalize
from bayesjax.sun.factors import CdfFactor
from bayesjax.sun.hamiltonian import sample_by_hmc
from bayesjax.sun.implicit_normal import Normal
from bayesjax.sun.importance import CoefficientSampler
from bayesjax.sun.mixture import LatentConditional, Mixture

# With this many rows per coefficient, the posterior is close enough to the EP Gaussian.
_ROWS_PER_COEFFICIENT = 8
# The rule for correlated blocks costs as much as a latent draw of about this size.
_CORRELATED_CROSSOVER = 2000
# Minimax tilting is tried up to this size even where chains on the coefficients are faster.
_MAX_ALWAYS_EXACT_SIZE = 150
_MIN_RELATIVE_ESS = 1 / 8
# Chains that need more thinning than this are replaced by Hamiltonian Monte Carlo, where that applies.
_MAX_THINNING_BEFORE_HMC = 16

_LATENT = Candidate(IntegrationMethod.TWISTED, lambda problem: build_twisted_sampler(problem.box))
_TILTED = Candidate(IntegrationMethod.TILTING, lambda problem: build_tilted_sampler(problem.box))
_COEFFICIENTS = Candidate(
    IntegrationMethod.IMPORTANCE_SAMPLING, lambda problem: CoefficientSampler.of(problem.whitened)
)

# Converts draws to a result, given whether they are of the latent variables or of the whitened coefficients.
type _Converter[Result] = Callable[[Problem, Array, Draws, bool], Result]


@frozen
class Problem:
    """``base(b) factor(b)`` for the duration of one call, with a cache of the derived matrices."""

    base: Normal
    factor: CdfFactor

    @property
    def is_wide(self) -> bool:
        """Whether there are at least as many coefficients as latent variables."""
        return self.base.dim >= self.factor.size

    @property
    def parameterizations(self) -> tuple[Candidate, ...]:
        """The parameterizations that apply, in the order in which they are tried."""
        row_count = self.factor.size
        if self.is_wide or not self.factor.has_rule:
            return (_LATENT,)
        if row_count > MAX_DIMENSION:
            return (_COEFFICIENTS,)
        is_tall = row_count > _ROWS_PER_COEFFICIENT * self.base.dim
        is_cheap = not self.factor.is_correlated or row_count > _CORRELATED_CROSSOVER
        return (_COEFFICIENTS, _LATENT) if is_tall and is_cheap else (_LATENT, _COEFFICIENTS)

    @functools.cached_property
    def whitened(self) -> CdfFactor:
        """The factor as a function of the noise of `base`."""
        return self.factor.whitened(self.base)

    @functools.cached_property
    def gram(self) -> Array | None:
        """The covariance of the predictors, unless there are more of them than coefficients."""
        return self.whitened.compute_gram() if self.is_wide else None

    @functools.cached_property
    def box(self) -> Box:
        """The orthant of the latent variables."""
        return self.whitened.build_box(self.gram if self.is_wide else self.whitened.compute_gram())

    @functools.cached_property
    def conditional(self) -> LatentConditional:
        """The distribution of the coefficients given the latent variables."""
        return LatentConditional.from_factor(self.base, self.factor, self.whitened, self.gram)

    def integrate(self, key: Array, tol: Real, max_draws: int | None) -> SelectedResult:
        """Estimate the mean of the factor under `base`."""
        if self.factor.size == 0:
            return SelectedResult(build_deterministic_result(0.0), IntegrationMethod.CLOSED_FORM)
        candidates = self.parameterizations
        if self.factor.size <= 2 or _COEFFICIENTS not in candidates:
            return integrate_box(key, self.box, tol, max_draws)
        if _LATENT not in candidates:
            return integrate_best(key, self, candidates, tol, max_draws)
        integrate_directly = functools.partial(
            integrate_best, key, self, (*candidates, _TILTED), tol, max_draws
        )
        if candidates[0] is _LATENT:
            return prefer_complement(key, self.box, tol, max_draws, integrate_directly)

        # The latent covariance is built only if the probability may be near 1.
        direct, may_be_near_one = integrate_directly(), _has_rare_exits(self.whitened)
        result, method = run_fallback_if(
            may_be_near_one, _replace_by_complement, direct, key, self, tol, max_draws=max_draws
        )
        if not is_concrete(direct):
            result = result._replace(log_z=result.log_z + keep_derivative(direct.result.log_z))
        return SelectedResult(result, method)

    def sample(self, key: Array, num_draws: int, method: str) -> Draws:
        """Return unweighted draws of the coefficients."""
        if self.factor.size == 0:
            return wrap_exact_draws(self.base.sample(key, num_draws))
        first = self.parameterizations[0]

        def run_chains(_: Draws | None = None) -> Draws:
            return _run_chains(self, key, first.build_sampler(self), num_draws, _convert_to_draws)

        if method == "exact":
            check_dimension(self.factor.size, "The latent vector")
        elif method == "chain" or (first is _COEFFICIENTS and self.factor.size > _MAX_ALWAYS_EXACT_SIZE):
            return run_chains()
        latents = sample_exactly(key, self.box, num_draws, allow_low_acceptance=method == "exact")
        needs_chains = method == "auto" and ~latents.exact
        if is_concrete(needs_chains) and needs_chains:
            return run_chains()
        return run_if(needs_chains, run_chains, _convert_to_draws(self, key, latents, True))

    def build_mixture(self, key: Array, num_draws: int) -> Mixture:
        """Return a weighted summary of the coefficients: from Sobol points or, at a low ESS, from chains."""
        if self.factor.size == 0:
            return Mixture.from_normal(self.base)
        return select_sampler(_MixtureTask(self, key, num_draws), self.parameterizations)[0]


def build_problem(base: Normal, factor: CdfFactor) -> Problem:
    """Return the `Problem`, or raise if it is too large for both parameterizations."""
    problem = Problem(base, factor)
    if _COEFFICIENTS not in problem.parameterizations or base.dim > MAX_DIMENSION:
        check_dimension(factor.size, "The latent vector")
    return problem


def _has_rare_exits(whitened: CdfFactor) -> Boolean:
    """`union.has_rare_exits` for the orthant, without its covariance."""
    if is_concrete(whitened) and np.min(np.asarray(whitened.offset)) <= 0:
        return np.False_
    return jnp.all(whitened.offset > MIN_THRESHOLD * whitened.compute_latent_sd())


def _replace_by_complement(
    direct: SelectedResult, key: Array, problem: Problem, tol: Real, max_draws: int | None
) -> SelectedResult:
    return prefer_complement(key, problem.box, tol, max_draws, lambda: direct)


def _is_latent(sampler: WeightedSampler) -> bool:
    return not isinstance(sampler, CoefficientSampler)


def _run_chains[Result](
    problem: Problem, key: Array, sampler: WeightedSampler, num_draws: int, convert: _Converter[Result]
) -> Result:
    """Run chains on `sampler`. If they mix slowly, run Hamiltonian Monte Carlo on the coefficients."""
    chain_key, is_latent = derive_seed(key, 1), _is_latent(sampler)
    if _COEFFICIENTS not in problem.parameterizations:
        return convert(problem, key, sample_by_chains(chain_key, sampler, num_draws), is_latent)
    draws = sample_by_chains(chain_key, sampler, num_draws, _MAX_THINNING_BEFORE_HMC)
    has_mixed = draws.reliable & (draws.ess >= TARGET_RELATIVE_ESS * num_draws)
    result, fitted = convert(problem, key, draws, is_latent), None if is_latent else sampler
    return run_fallback_if(
        ~has_mixed, _run_hmc, result, problem, key, fitted, num_draws=num_draws, convert=convert
    )


def _run_hmc[Result](
    _: Result,
    problem: Problem,
    key: Array,
    sampler: CoefficientSampler | None,
    num_draws: int,
    convert: _Converter[Result],
) -> Result:
    sampler = sampler or CoefficientSampler.of(problem.whitened)
    return convert(problem, key, sample_by_hmc(derive_seed(key, 1), sampler, num_draws), False)


def _convert_to_draws(problem: Problem, key: Array, draws: Draws, is_latent: bool) -> Draws:
    if is_latent:
        return dataclasses.replace(
            draws, values=problem.conditional.sample(derive_seed(key, 2), draws.values)
        )
    return dataclasses.replace(draws, values=_unwhiten(problem.base, draws.values))


def _convert_to_mixture(
    problem: Problem, key: Array, draws: Draws, is_latent: bool, weights: Array | None = None
) -> Mixture:
    """Return a mixture in the shapes of the first parameterization, which a trace has compiled."""
    xp, base, values, status = get_array_module(), problem.base, draws.values, draws.status
    weights = xp.full(len(values), 1 / len(values), values.dtype) if weights is None else weights
    if problem.parameterizations[0] is _COEFFICIENTS:
        if is_latent:
            points = _convert_to_draws(problem, key, draws, is_latent).values
            return Mixture(weights, points, xp.eye(base.dim), xp.zeros(base.dim), None, status)
        return Mixture(weights, values, _compute_basis(base), base.mean, None, status)
    if is_latent:
        return problem.conditional.build_mixture(weights, values, status)
    padding = problem.factor.size - base.dim
    values, basis = (
        xp.pad(values, ((0, 0), (0, padding))),
        xp.pad(_compute_basis(base), ((0, padding), (0, 0))),
    )
    zero_root = jax.tree.map(xp.zeros_like, problem.conditional.compute_covariance_root())
    return Mixture(weights, values, basis, base.mean, zero_root, status)


class _WeightedDraws(NamedTuple):
    values: Array
    weights: Array
    relative_ess: Array
    """Zero unless `status` is OK."""
    status: Integer


@frozen
class _MixtureTask(SamplingTask[_WeightedDraws, Mixture]):
    target: Problem
    key: Array
    num_draws: int = static()

    def run_pilot(self, sampler: WeightedSampler, is_first: bool) -> _WeightedDraws:
        return _sample_normalized(self.key, sampler, self.num_draws)

    def is_sufficient(self, pilot: _WeightedDraws) -> Boolean:
        return pilot.relative_ess >= _MIN_RELATIVE_ESS

    def build_result(self, trial: Trial[_WeightedDraws]) -> Mixture:
        draws = Draws(trial.pilot.values, status=trial.pilot.status)
        return _convert_to_mixture(
            self.target, self.key, draws, _is_latent(trial.sampler), trial.pilot.weights
        )

    def get_sort_key(
        self, trial: Trial[_WeightedDraws], trials: Sequence[Trial[_WeightedDraws]]
    ) -> tuple[float, ...]:
        return (-float(trial.pilot.relative_ess),)

    def complete(self, trial: Trial[_WeightedDraws]) -> Mixture:
        if self.is_sufficient(trial.pilot):
            return self.build_result(trial)
        return _run_chains(
            self.target, self.key, trial.sampler, len(trial.pilot.weights), _convert_to_mixture
        )


@jax.jit(static_argnums=2)
def _sample_normalized(key: Array, sampler: WeightedSampler, num_draws: int) -> _WeightedDraws:
    values, log_weights = sample_weighted(key, sampler, num_draws)
    relative_ess = compute_ess(log_weights) / len(log_weights)
    status = get_first_failure(
        (jnp.isnan(relative_ess), Status.NAN_DENSITY),
        (sampler.get_rounding_error() > MAX_BIAS, Status.ROUNDING),
    )
    return _WeightedDraws(
        values, normalize(log_weights), jnp.where(status == Status.OK, relative_ess, 0), status
    )


@jax.jit
def _unwhiten(base: Normal, noise: Array) -> Array:
    return base.mean + base.root.unwhiten(noise)


@jax.jit
def _compute_basis(base: Normal) -> Array:
    return base.root.unwhiten(jnp.eye(base.dim))
