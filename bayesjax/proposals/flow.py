"""A normalising flow: affine couplings, a linear map, then a flexible marginal for each coordinate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.proposal import Proposal
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import NumericArray
from bayesjax.proposals.gaussian import Affine
from bayesjax.proposals.warped import apply_sinh, invert_sinh

_BOUND = 5.0


class Coupling(NamedTuple):
    """A network with one hidden layer, giving a shift and a log scale."""

    hidden: Array
    bias: Array
    output: Array


@frozen
class Flow(Proposal):
    """``base.unwhiten(tails(splines(mixing @ couplings(z))))`` for standard normal z.

    Each coupling shifts and scales half of the coordinates by a function of the others, and the linear map
    rotates the resulting curves. A rational-quadratic spline and a sinh tail in each coordinate let a
    marginal be skewed, heavy-tailed or multimodal. Make one with ``bj.variational.fit(key, model, "flow")``.

    References: Dinh, Sohl-Dickstein and Bengio (2017), Density estimation using Real NVP; Durkan, Bekasov,
    Murray and Papamakarios (2019), Neural spline flows.

    Examples:
        >>> flow = bj.variational.Flow.initial(jax.random.key(0), 2)
        >>> round(float(flow.log_prob(jnp.zeros(2))), 4)
        -1.8379
    """

    couplings: Coupling
    """Stacked along a leading axis of layers."""
    mixing: Array
    splines: Array
    """Shape ``(3, dim, bins)``: log widths, heights and derivatives."""
    log_tail_scales: Array
    base: Affine | None = None

    @staticmethod
    def initial(key: Array, dim: int, num_layers: int = 2, num_bins: int = 16) -> Flow:
        """A flow that is close to the standard normal."""
        width = int(np.clip(2 * dim, 16, 128))
        weights = jax.random.normal(key, (num_layers, dim + 1, width))
        couplings = Coupling(
            weights[:, 1:] / np.sqrt(dim), weights[:, 0], jnp.zeros((num_layers, width + 1, 2 * dim))
        )
        return Flow(couplings, jnp.eye(dim), jnp.zeros((3, dim, num_bins)), jnp.full(dim, np.log(8.0), float))

    @property
    def dim(self) -> int:
        return self.splines.shape[-2]

    def transform(self, noise: Array) -> tuple[Array, Array]:
        coupled, log_volume = self._apply_couplings(noise, inverse=False)
        spline_output, log_derivative = _apply_spline(self.splines, coupled @ self.mixing.T, inverse=False)
        point, tail_derivative = apply_sinh(spline_output, jnp.exp(self.log_tail_scales), 0.0)
        return self.base.unwhiten(point) if self.base else point, self._compute_log_prob(
            noise, log_volume + log_derivative, tail_derivative
        )

    def log_prob(self, point: Array) -> Array:
        spline_output, tail_derivative = invert_sinh(
            self.base.whiten(point) if self.base else point, jnp.exp(self.log_tail_scales), 0.0
        )
        mixed, log_derivative = _apply_spline(self.splines, spline_output, inverse=True)
        noise, log_volume = self._apply_couplings(mixed @ jnp.linalg.inv(self.mixing).T, inverse=True)
        return self._compute_log_prob(noise, log_volume + log_derivative, tail_derivative)

    def _compute_log_prob(self, noise: Array, log_volume: Array, tail_derivative: Array) -> Array:
        log_volume += jnp.linalg.slogdet(self.mixing)[1] + jnp.sum(jnp.log(tail_derivative))
        return standard_normal_log_prob(noise) - log_volume - (self.base.log_volume if self.base else 0)

    def _apply_couplings(self, point: Array, inverse: bool) -> tuple[Array, Array]:
        # Pairs of layers split the coordinates into halves, then quarters, and so on.
        layer = np.arange(len(self.couplings.bias))[:, None]
        masks = (np.arange(self.dim) * 2 ** (1 + layer // 2) // self.dim + layer + 1) % 2

        def apply_layer(point: Array, layer: tuple[Coupling, NumericArray]) -> tuple[Array, Array]:
            coupling, mask = layer
            inner = (point * mask) @ coupling.hidden + coupling.bias
            # Quadratic near zero, like the ridge of a typical posterior, and linear in the tails.
            hidden = (4 * jnp.sqrt(16 + inner**2) - 16) / np.sqrt(len(inner))
            shift, raw_log_scale = (hidden @ coupling.output[1:] + coupling.output[0]).reshape(2, -1) * (
                1 - mask
            )
            log_scale = raw_log_scale / jnp.sqrt(1 + (raw_log_scale / 3) ** 2)
            transformed = (
                (point - shift) * jnp.exp(-log_scale) if inverse else point * jnp.exp(log_scale) + shift
            )
            return transformed, jnp.sum(log_scale)

        point, log_volumes = jax.lax.scan(
            apply_layer, jnp.asarray(point, float), (self.couplings, masks), reverse=inverse
        )
        return point, jnp.sum(log_volumes)


def _apply_spline(parameters: Array, value: Array, inverse: bool) -> tuple[Array, Array]:
    """Return the map or its inverse, and the forward log determinant. It is the identity beyond `_BOUND`."""
    widths, heights = 2 * _BOUND * jax.nn.softmax(parameters[:2], -1)
    derivatives = jnp.pad(jnp.exp(parameters[2, :, 1:]), ((0, 0), (1, 1)), constant_values=1)
    lefts, bottoms = (jnp.cumsum(sizes, 1) - sizes - _BOUND for sizes in (widths, heights))
    is_inside = jnp.abs(value) < _BOUND
    bounded_value = jnp.where(is_inside, value, 0)
    bin_indices = jnp.sum(bounded_value[:, None] >= (bottoms if inverse else lefts)[:, 1:], 1)
    table = jnp.stack([lefts, bottoms, widths, heights, derivatives[:, :-1], derivatives[:, 1:]], -1)
    left, bottom, width, height, left_derivative, right_derivative = table[
        np.arange(len(table)), bin_indices
    ].T
    secant_slope = height / width
    excess = left_derivative + right_derivative - 2 * secant_slope
    if inverse:
        output_offset = bounded_value - bottom
        a, b = (
            height * (secant_slope - left_derivative) + output_offset * excess,
            height * left_derivative - output_offset * excess,
        )
        t = 2 * secant_slope * output_offset / (b + jnp.sqrt(b**2 + 4 * a * secant_slope * output_offset))
    else:
        t = (bounded_value - left) / width
    denominator = secant_slope + excess * t * (1 - t)
    result = (
        left + t * width
        if inverse
        else bottom + height * (secant_slope * t**2 + left_derivative * t * (1 - t)) / denominator
    )
    derivative = (secant_slope / denominator) ** 2 * (
        right_derivative * t**2 + 2 * secant_slope * t * (1 - t) + left_derivative * (1 - t) ** 2
    )
    return jnp.where(is_inside, result, value), jnp.sum(jnp.where(is_inside, jnp.log(derivative), 0))
