"""The standard normal's tails, to rounding error, with correct derivatives of every order.

All results derive from one smooth function. For x >= 0 write the hazard as a continued
fraction truncated after its first term, phi(x) / Phi(-x) = x + 1 / (x + q(x)). The remainder q
gives the tail mass, and the mean and variance of the tail, with no cancellation. It is one
polynomial with no branches, so the compiler vectorises it.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

# (x + 4) q(x) in t = (x - 4) / (x + 4), highest power first: the interpolant at 30
# Chebyshev nodes, computed with 60 digits.
_REMAINDER_COEFFICIENTS = (
    -1.4837136112377233e-07,
    -3.33667427551751e-07,
    1.5003816044494518e-06,
    3.4096083887699825e-06,
    -7.608587064646848e-06,
    -1.7671046676638758e-05,
    2.6616299121530334e-05,
    6.431512655818355e-05,
    -7.476732333657972e-05,
    -0.000192194394454022,
    0.0001852818703870249,
    0.0005163051212246266,
    -0.000430742888475193,
    -0.0013070824193996454,
    0.0009816499531149316,
    0.0031818954415318242,
    -0.0022780432090586398,
    -0.0075090787243526965,
    0.005569486028653339,
    0.017242779731427776,
    -0.014672894516956294,
    -0.03849638589575375,
    0.04192779988026153,
    0.08245715020387401,
    -0.130007281406491,
    -0.1586867644274569,
    0.4457430557426346,
    0.1495019949885698,
    -1.8535921784840346,
    3.4598699349849467,
)
# -ndtri(p) / s in 1 / sqrt(s), s = sqrt(-2 log p), p <= 1/2: an initial approximation, accurate to 3e-7.
_QUANTILE_COEFFICIENTS = (
    0.991015184934,
    -5.97005784717,
    15.9135899508,
    -24.7878668215,
    25.3770970413,
    -18.7115286866,
    10.9408515306,
    -4.81251560974,
    -0.216955656795,
    0.00618894589372,
    -9.51892401171e-05,
    1.00000029062,
)
_ATANH_SERIES = tuple(2 / n for n in range(21, 0, -2))


def convert_to_float(x: ArrayLike) -> Array:
    """Convert `x` to an array of at least single precision."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(float)
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Estrin's scheme, whose short chains of products keep the processor's pipeline full."""
    terms: list[Array | float] = list(coefficients[::-1])
    while len(terms) > 1:
        pairs = [terms[i] + terms[i + 1] * x for i in range(0, len(terms) - 1, 2)]
        terms = [*pairs, *terms[2 * len(pairs) :]]
        x = x * x
    return jnp.asarray(terms[0])


def _compute_log(x: Array, x_minus_one: Array) -> Array:
    """Log of a positive, finite x; near 1 it is log1p(x_minus_one). Not differentiable.

    One series serves both forms, where `jnp.log` and `jnp.log1p` would each be evaluated.
    """
    info = jnp.finfo(x.dtype)
    integer = jnp.dtype(f"int{info.bits}")
    bits = lax.bitcast_convert_type(x, integer)
    pivot = lax.bitcast_convert_type(jnp.asarray(math.sqrt(0.5), x.dtype), integer)
    exponent = (bits - pivot) >> info.nmant
    mantissa = lax.bitcast_convert_type(bits - (exponent << info.nmant), x.dtype)
    excess = jnp.where(exponent == 0, x_minus_one, mantissa - 1)
    ratio = excess / (2 + excess)
    power = exponent.astype(jnp.int32).astype(x.dtype)
    return power * math.log(2) + ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@jax.custom_jvp
def fast_log(x: Array, x_minus_one: Array) -> Array:
    """Log of a finite x >= 0, given also x - 1, which may hold more digits when x is near 1."""
    return jnp.where(x > 0, _compute_log(x, x_minus_one), jnp.where(x == 0, -jnp.inf, jnp.nan))


@fast_log.defjvp
def _fast_log_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return fast_log(*primals), tangents[0] / primals[0]


def _clip_magnitude(x: Array) -> Array:
    """Return |x|, clipped so that its square is finite."""
    return jnp.minimum(jnp.abs(x), 0.5 * math.sqrt(jnp.finfo(x.dtype).max))


def _compute_remainder(x: Array) -> Array:
    # Ending on a division stops XLA from copying the polynomial into each consumer.
    return _evaluate_polynomial(_REMAINDER_COEFFICIENTS, (x - 4) / (x + 4)) / (x + 4)


def _compute_scaled_tail(x: Array) -> Array:
    """Phi(-x) exp(x^2 / 2) for x >= 0."""
    shifted = x + _compute_remainder(x)
    return shifted / (x * shifted + 1) * math.exp(-LOG_SQRT_2PI)


def log_pdf(x: ArrayLike) -> Array:
    """Log density of the standard normal."""
    return -0.5 * jnp.square(convert_to_float(x)) - LOG_SQRT_2PI


@jax.custom_jvp
def _log_ndtr(x: Array) -> Array:
    scaled = _compute_scaled_tail(_clip_magnitude(x))
    exponent = -0.5 * x * x
    tail = scaled * jnp.exp(exponent)
    is_left = x <= 0
    logarithm = _compute_log(jnp.where(is_left, scaled, 1 - tail), jnp.where(is_left, scaled - 1, -tail))
    return logarithm + jnp.where(x > 0, 0, exponent)


@_log_ndtr.defjvp
def _log_ndtr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _log_ndtr(primals[0]), _tail_moments(primals[0])[0] * tangents[0]


@jax.jit
def log_ndtr(x: ArrayLike) -> Array:
    """log Phi(x), the log of the standard normal cdf.

    Examples:
        >>> round(float(log_ndtr(-10.0)), 3)
        -53.231
    """
    return _log_ndtr(convert_to_float(x))


@jax.custom_jvp
def _tail_moments(x: Array) -> tuple[Array, Array, Array]:
    magnitude = _clip_magnitude(x)
    remainder = lax.optimization_barrier(_compute_remainder(magnitude))
    left_mean_excess = 1 / (magnitude + remainder)
    density = jnp.exp(log_pdf(x))
    right_ratio = density / (1 - density / (magnitude + left_mean_excess))
    is_left = x <= 0
    return (
        jnp.where(is_left, left_mean_excess - x, right_ratio),
        jnp.where(is_left, left_mean_excess, right_ratio + x),
        jnp.where(
            is_left,
            left_mean_excess * (remainder - left_mean_excess),
            1 - right_ratio * (right_ratio + magnitude),
        ),
    )


@_tail_moments.defjvp
def _tail_moments_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    (x,), (dx,) = primals, tangents
    ratio, mean_excess, variance = _tail_moments(x)
    is_finite = jnp.isfinite(x)
    curvature = jnp.where(is_finite, ratio, 1) * jnp.where(is_finite, mean_excess, x < 0)
    third_cumulant = jnp.where(is_finite, curvature * mean_excess - ratio * variance, 0)
    return (ratio, mean_excess, variance), (-curvature * dx, variance * dx, third_cumulant * dx)


@jax.jit
def compute_tail_moments(x: ArrayLike) -> tuple[Array, Array, Array]:
    """For Z standard normal given Z > -x: its mean, its mean plus x, and its variance.

    The mean is zeta(x) = phi(x) / Phi(x), the derivative of `log_ndtr`. The second
    derivative is minus the product of the first two results.

    Examples:
        >>> round(float(compute_tail_moments(-40.0)[0]), 3)
        40.025
    """
    return _tail_moments(convert_to_float(x))


def _compute_lower_quantile(log_p: Array) -> Array:
    """-ndtri(p) for p <= 1/2: an initial approximation, then one step of Halley's method."""
    # Fused into one loop, these stages make a chain too long for the processor to overlap.
    log_p = lax.optimization_barrier(log_p)
    root = _clip_magnitude(jnp.sqrt(-2 * log_p))
    x = root * _evaluate_polynomial(_QUANTILE_COEFFICIENTS, lax.rsqrt(root))
    x = lax.optimization_barrier(x)
    mean_excess = lax.optimization_barrier(1 / (x + _compute_remainder(x)))
    hazard = x + mean_excess
    step = (-0.5 * x * x - LOG_SQRT_2PI - _compute_log(hazard, hazard - 1) - log_p) / hazard
    return jnp.where(log_p == -jnp.inf, jnp.inf, x + step * (1 - 0.5 * mean_excess * step))


def _compute_quantile(log_p: Array, complement: Array) -> Array:
    """ndtri(p) from log p and 1 - p, each used where it is accurate."""
    is_left = complement > 0.5
    magnitude = _compute_lower_quantile(jnp.where(is_left, log_p, fast_log(complement, complement - 1)))
    return jnp.where(is_left, -magnitude, magnitude)


@jax.custom_jvp
def _ndtri_exp(log_p: Array) -> Array:
    log_p = lax.optimization_barrier(log_p)
    return _compute_quantile(log_p, -jnp.expm1(log_p))


@_ndtri_exp.defjvp
def _ndtri_exp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x = _ndtri_exp(primals[0])
    return x, tangents[0] / _tail_moments(x)[0]


@jax.jit
def ndtri_exp(log_p: ArrayLike) -> Array:
    """The x with log Phi(x) = `log_p`: the inverse of `log_ndtr`.

    Examples:
        >>> round(float(ndtri_exp(log_ndtr(-100.0))), 3)
        -100.0
    """
    return _ndtri_exp(convert_to_float(log_p))


def standard_normal_log_prob(noise: Array) -> Array:
    """The log density of N(0, I) along the last axis."""
    return -0.5 * jnp.sum(noise**2, -1) - noise.shape[-1] * LOG_SQRT_2PI
