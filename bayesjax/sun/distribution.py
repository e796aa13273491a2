"""The unified skew-normal distribution."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import as_array, as_floats, check_count, check_key
from bayesjax.core.labeled_inputs import align_arguments, align_axis, find_order, get_shared_labels
from bayesjax.core.status import Status
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.box import (
    MAX_DIMENSION,
    Box,
    UserArray,
    as_finite,
    as_vector,
    check_dimension,
)
from bayesjax.gaussian.fallback import detach
from bayesjax.gaussian.probability import DEFAULT_TOL, check_stopping_arguments, integrate_box
from bayesjax.gaussian.results import (
    SelectedResult,
    add_log_factor,
    build_deterministic_result,
    divide_results,
)
from bayesjax.gaussian.truncated import check_sampling_method
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import get_array_module, is_concrete
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import Real
from bayesjax.sun.blocks import Blocks
from bayesjax.sun.factors import CdfFactor
from bayesjax.sun.implicit_normal import Normal, Root
from bayesjax.sun.method_selection import Problem, build_problem
from bayesjax.sun.mixture import Mixture, Moments

_SUMMARY_DRAW_COUNT = 8192
_SCALAR_FIELDS = ("log_z", "stderr", "status", "relative_ess", "pareto_k", "draw_count")


@frozen
class SUN:
    """The unified skew-normal ``SUN(xi, Omega, Delta, gamma, Gamma)``; build one with `normal` or `unified`.

    Its density is proportional to ``phi(b - xi; Omega) Phi(a + B b; R)``, which is how it is stored. The
    published parameters are properties. Methods that need a multivariate normal cdf take a key, and return
    an `Evidence` whose `log_z` is the estimate.

    Reference: Arellano-Valle and Azzalini (2006), On the unification of families of skew-normal
    distributions, Scandinavian Journal of Statistics 33.

    Examples:
        >>> skewed = bj.sun.unified([0.0], [[1.0]], [[0.8]], [0.0], [[1.0]])
        >>> round(float(np.exp(skewed.log_cdf(jax.random.key(0), [0.0]).log_z)), 4)
        0.2048
    """

    base: Normal
    factor: CdfFactor
    _: dataclasses.KW_ONLY
    names: tuple[Hashable, ...] | None = static(default=None)
    """The label of each coordinate, if it was built from labelled input."""

    @property
    def dim(self) -> int:
        """The length p of the variable."""
        return self.base.dim

    @property
    def latent_dim(self) -> int:
        """The number m of latent variables; with none, the distribution is normal."""
        return self.factor.size

    @property
    def xi(self) -> Array:
        """The location, of length p."""
        return self.base.mean

    @property
    @entry_point
    def Omega(self) -> Array:
        """The (p, p) scale matrix."""
        return self.base.root.covariance()

    @property
    @entry_point
    def Delta(self) -> Array:
        """The (p, m) skewness matrix."""
        whitened = self.factor.whitened(self.base)
        cross = self.base.root.unwhiten(whitened.design).T
        return cross / jnp.sqrt(self.base.root.variance())[:, None] / whitened.compute_latent_sd()

    @property
    @entry_point
    def gamma(self) -> Array:
        """The m truncation points."""
        whitened = self.factor.whitened(self.base)
        return whitened.offset / whitened.compute_latent_sd()

    @property
    @entry_point
    def Gamma(self) -> Array:
        """The (m, m) correlation matrix of the latent variables."""
        whitened = self.factor.whitened(self.base)
        return whitened.build_box(whitened.compute_gram()).correlation

    @entry_point
    def log_normalizer(
        self, key: Array, *, tol: float = DEFAULT_TOL, max_draws: int | None = None
    ) -> Evidence:
        """``log Phi(gamma; Gamma)``."""
        return (
            self._build_problem().integrate(key, *check_stopping_arguments(key, tol, max_draws)).to_evidence()
        )

    @entry_point
    def log_density(self, key: Array, x: UserArray, *, tol: float = DEFAULT_TOL) -> Evidence:
        """The log of ``phi(x - xi; Omega) Phi(a + B x; R) / Phi(gamma; Gamma)``, at a point or each row."""
        tol, _ = check_stopping_arguments(key, tol, None)
        x = as_finite(self._align_coordinates(x, "x"), "x")
        x = x[..., None] if self.dim == 1 and x.shape[-1:] != (1,) else x
        if x.ndim not in (1, 2) or x.shape[-1] != self.dim:
            raise ValueError(f"x must have shape ({self.dim},) or (n, {self.dim}); got {x.shape}")
        numerator = _estimate_log_kernel(self.drop_names(), derive_seed(key, 3), x, tol / 2**0.5)
        return self._normalize(key, numerator, tol)

    @entry_point
    def log_cdf(self, key: Array, x: UserArray, *, tol: float = DEFAULT_TOL) -> Evidence:
        """``log P(b <= x)``: an orthant probability in m + p dimensions, over ``Phi(gamma; Gamma)``."""
        tol, _ = check_stopping_arguments(key, tol, None)
        x = as_vector(as_floats(self._align_coordinates(x, "x"), "x"), "x", self.dim)
        check_dimension(self.dim + self.latent_dim, "The cdf's integral")
        if is_concrete(x) and (x == -np.inf).any():
            return Evidence.of(-np.inf, 0.0, Status.OK, "closed_form")
        joint, _ = integrate_box(
            derive_seed(key, 3), _build_joint_box(self.drop_names(), x), tol / 2**0.5, None
        )
        return self._normalize(key, joint, tol)

    @entry_point
    def log_mgf(self, key: Array, t: UserArray, *, tol: float = DEFAULT_TOL) -> Evidence:
        """The log of ``exp(xi't + t'Omega t / 2) Phi(gamma + Delta' omega t; Gamma) / Phi(gamma; Gamma)``."""
        tol, _ = check_stopping_arguments(key, tol, None)
        t = as_vector(as_finite(self._align_coordinates(t, "t"), "t"), "t", self.dim)
        loadings = self.base.root.compute_loadings(t)
        shifted = Normal(self.xi + self.base.root.unwhiten(loadings), self.base.root)
        result, _ = build_problem(shifted, self.factor).integrate(derive_seed(key, 3), tol / 2**0.5, None)
        return self._normalize(key, add_log_factor(result, self.xi @ t + loadings @ loadings / 2), tol)

    @entry_point
    def sample(self, key: Array, num_draws: int, *, method: str = "auto") -> Draws:
        """Draws of shape ``(num_draws, p)``, as a Gaussian vector plus a linear map of a truncated one.

        Args:
            key: A JAX key.
            num_draws: The number of draws.
            method: "auto" gives exact, independent draws where minimax tilting is fast enough, and otherwise
                uses checked Markov chains; `exact` in the result says which. "exact" and "chain" force one.
        """
        check_key(key)
        check_sampling_method(method)
        return detach(self._build_problem()).sample(key, check_count(num_draws, "num_draws"), method)

    @entry_point
    def moments(self, key: Array, *, num_draws: int = _SUMMARY_DRAW_COUNT) -> Moments:
        """The mean and variance of each coordinate, with the Monte Carlo error of the mean."""
        return self._build_mixture(key, num_draws).moments()

    def mean(self, key: Array, *, num_draws: int = _SUMMARY_DRAW_COUNT) -> Array:
        """The mean."""
        return self.moments(key, num_draws=num_draws).mean

    def variance(self, key: Array, *, num_draws: int = _SUMMARY_DRAW_COUNT) -> Array:
        """The variance of each coordinate."""
        return self.moments(key, num_draws=num_draws).variance

    @entry_point
    def covariance(self, key: Array, *, num_draws: int = _SUMMARY_DRAW_COUNT) -> Array:
        """The (p, p) covariance."""
        return self.summarize(key, num_draws).covariance()

    @entry_point
    def summarize(self, key: Array, num_draws: int = _SUMMARY_DRAW_COUNT) -> Mixture:
        """The distribution as a weighted mixture of Gaussians, which gives moments and predictions."""
        return self._build_mixture(key, num_draws)

    @entry_point
    def affine(self, matrix: UserArray, offset: UserArray = 0.0) -> SUN:
        """The distribution of ``offset + matrix @ b``, for a matrix of full row rank."""
        matrix = self._align_coordinates(matrix, "matrix")
        rows = {"matrix": matrix, "offset": offset}, {"matrix": (-2,)}
        names, (matrix, offset) = get_shared_labels(*rows), align_arguments(*rows)
        matrix = as_finite(matrix, "matrix")
        matrix = matrix[None] if matrix.ndim == 1 else matrix
        if matrix.ndim != 2 or not 0 < len(matrix) <= matrix.shape[1] == self.dim:
            raise ValueError(
                f"matrix must have {self.dim} columns and at most as many rows; got {matrix.shape}"
            )
        offset = as_vector(as_finite(offset, "offset"), "offset", len(matrix))
        loadings = self.base.root.compute_loadings(matrix)
        axes, triangle = jnp.linalg.qr(loadings.T)
        min_pivot = 100 * jnp.finfo(triangle.dtype).eps * jnp.linalg.norm(loadings, axis=1)
        if is_concrete(triangle) and (jnp.abs(jnp.diagonal(triangle)) <= min_pivot).any():
            raise ValueError("matrix must have linearly independent rows")
        base = Normal(offset + matrix @ self.xi, Root.from_scale(triangle.T))
        whitened = self.factor.whitened(self.base)
        retained = whitened.design @ axes
        design = retained @ base.root.inverse_scale
        factor = dataclasses.replace(self.factor, offset=whitened.offset - design @ base.mean, design=design)
        if len(matrix) == self.dim or not self.latent_dim:
            return SUN(base, factor, names=names)
        # The directions that the map drops become noise in the latent variables.
        check_dimension(self.latent_dim, "The latent vector")
        dropped = whitened.design - retained @ axes.T
        noise = Blocks(((self.factor.noise.to_dense() + dropped @ dropped.T)[None],))
        return SUN(base, CdfFactor(factor.offset, design, noise), names=names)

    def marginal(self, indices: UserArray) -> SUN:
        """The distribution of ``b[indices]``."""
        indices = self._check_indices(indices)
        marginal = self.affine(indices[:, None] == np.arange(self.dim))
        return dataclasses.replace(marginal, names=self._get_names(indices))

    @entry_point
    def conditional(self, indices: UserArray, values: UserArray) -> SUN:
        """The distribution of the other coordinates, in their order, given ``b[indices] = values``."""
        fixed = self._check_indices(indices)
        free = np.setdiff1d(np.arange(self.dim), fixed)
        if not len(free):
            raise ValueError("indices must leave at least one coordinate free")
        values = align_axis(values, 0, self._get_names(fixed), "values", "indices")
        values = as_vector(as_finite(values, "values"), "values", len(fixed))
        root = self.base.root
        if root.scale.ndim == 1 and not root.shrinkages:
            base = Normal(self.xi[free], Root.from_scale(root.scale[free]))
        else:
            check_dimension(self.dim, "The conditional's covariance")
            count, order = len(fixed), np.concatenate([fixed, free])
            triangle = jnp.linalg.qr(root.compute_loadings(jnp.eye(self.dim)[order]).T, mode="r").T
            noise = jnp.linalg.solve(triangle[:count, :count], values - self.xi[fixed])
            base = Normal(
                self.xi[free] + triangle[count:, :count] @ noise, Root.from_scale(triangle[count:, count:])
            )
        offset, design = self.factor.offset, self.factor.design
        return SUN(
            base,
            dataclasses.replace(
                self.factor, offset=offset + design[:, fixed] @ values, design=design[:, free]
            ),
            names=self._get_names(free),
        )

    @entry_point
    def broadcast(self, dim: int) -> SUN:
        """This distribution for `dim` coefficients: a one-dimensional normal is repeated, independently."""
        if self.dim == dim:
            return SUN(self.base, self.factor, names=self.names)
        if self.dim != 1 or self.latent_dim:
            raise ValueError(f"prior has {self.dim} coefficients, but the model has {dim}")
        xp = get_array_module()
        return SUN(
            build_normal(xp.repeat(self.xi, dim), xp.repeat(self.base.root.scale.ravel(), dim)),
            CdfFactor.empty(dim),
        )

    def reorder(self, names: tuple[Hashable, ...] | None) -> SUN:
        """This distribution with its coordinates in the order of `names`, if both have labels."""
        has_default_names = names == tuple(range(self.dim)) and set(names or ()) != set(self.names or ())
        order = None if has_default_names or self.dim == 1 else find_order(self.names, names, "prior", "X")
        if order is None:
            return self
        root = self.base.root
        if root.scale.ndim > 1 or root.shrinkages:
            return self.marginal(order)
        factor = dataclasses.replace(self.factor, design=self.factor.design[:, order])
        return SUN(Normal(self.xi[order], Root.from_scale(root.scale[order])), factor, names=names)

    def drop_names(self) -> SUN:
        """The distribution to pass to compiled code, so that other labels compile nothing."""
        return SUN(self.base, self.factor)

    def _get_names(self, indices: np.ndarray) -> tuple[Hashable, ...] | None:
        return None if self.names is None else tuple(self.names[index] for index in indices)

    def _align_coordinates(self, value: UserArray, name: str) -> UserArray:
        return align_axis(value, -1, self.names if self.dim > 1 else None, name, "the distribution")

    def _build_problem(self) -> Problem:
        return build_problem(self.base, self.factor)

    def _build_mixture(self, key: Array, num_draws: int) -> Mixture:
        check_key(key)
        return detach(self._build_problem()).build_mixture(key, check_count(num_draws, "num_draws", 256))

    def _normalize(self, key: Array, numerator: MethodResult, tol: Real) -> Evidence:
        normalizer, method = self._build_problem().integrate(key, tol / 2**0.5, None)
        return SelectedResult(divide_results(numerator, normalizer), method).to_evidence()

    def _check_indices(self, indices: UserArray) -> np.ndarray:
        if as_array(indices, "indices").dtype == bool:
            indices = self._align_coordinates(indices, "indices")
        indices = np.atleast_1d(as_array(indices, "indices"))
        if indices.dtype == bool and indices.shape == (self.dim,):
            indices = np.flatnonzero(indices)
        is_valid = (
            indices.dtype.kind == "i"
            and indices.ndim == 1
            and ((-self.dim <= indices) & (indices < self.dim)).all()
        )
        if not is_valid or not 0 < len(indices) == len(set(indices % self.dim)):
            raise ValueError(f"indices must be distinct whole numbers below {self.dim}; got {indices}")
        return indices % self.dim

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.dim}, latent_dim={self.latent_dim})"


@jax.jit
def _build_joint_box(sun: SUN, x: Array) -> Box:
    """The event that the latent variables are positive and ``-b > -x``."""
    whitened = sun.factor.whitened(sun.base)
    cross = sun.base.root.unwhiten(whitened.design)
    cov = jnp.block(
        [
            [whitened.compute_gram() + whitened.noise.to_dense(), -cross],
            [-cross.T, sun.base.root.covariance()],
        ]
    )
    return Box.from_moments(
        jnp.concatenate([whitened.offset, -sun.xi]), cov, jnp.concatenate([0 * whitened.offset, -x]), None
    )


@jax.jit
def _estimate_log_kernel(sun: SUN, key: Array, points: Array, tol: Real) -> MethodResult:
    """Return the unnormalised log density at a point, or at each row."""
    factor = sun.factor
    uses_box = not factor.has_rule or (factor.is_correlated and factor.size <= MAX_DIMENSION // 10)

    def estimate(point: Array) -> dict[str, Real]:
        if uses_box:
            mean = factor.offset + factor.design @ point
            box = Box.from_moments(mean, factor.noise.to_dense(), 0 * factor.offset, None)
            result = integrate_box(key, box, tol, None).result
        else:
            result = build_deterministic_result(
                factor.log_value(point), jnp.abs(factor.compute_rule_error(point))
            )
        fields = add_log_factor(result, sun.base.log_prob(point))._asdict()
        return {name: fields[name] for name in _SCALAR_FIELDS}

    rows = points.reshape(-1, sun.dim)
    fields = (
        jax.lax.map(estimate, rows) if uses_box else chunked_map(estimate, rows, factor.cdf_count + sun.dim)
    )
    return MethodResult(**jax.tree.map(lambda leaf: leaf.reshape(points.shape[:-1]), fields))


@jax.jit
def build_normal(mean: Array, scale: Array) -> Normal:
    """A normal from its sds or its Cholesky factor."""
    return Normal(mean, Root.from_scale(scale))
