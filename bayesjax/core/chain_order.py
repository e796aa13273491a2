"""Posterior draws put in order, one chain after another, so that their autocorrelation can be measured."""

import jax
import numpy as np

from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import NumericArray

_MAX_TESTED_COLUMNS = 16
_MIN_CHAIN_LENGTH = 8
# In standard errors of the autocorrelation of independent draws, which is tested at many lags.
_MIN_SIGNIFICANCE = 6.0


def order_by_chain[Values: NumericArray](draws: Values) -> Values:
    """Reorder draws of shape ``(draw, ...)`` by chain if they alternate between chains.

    emcee stores ``(step, walker)``, so that consecutive draws are independent and each one resembles the draw
    ``walker_count`` rows before it. Within one chain the autocorrelation never has such an isolated peak.
    """
    xp, draw_count = get_array_module(), len(draws)
    if draw_count < 2 * _MIN_CHAIN_LENGTH:
        return draws
    columns = draws.reshape(draw_count, -1)
    tested_indices = np.unique(np.linspace(0, columns.shape[1] - 1, _MAX_TESTED_COLUMNS).astype(int))
    correlations = _compute_rank_autocorrelation(columns[:, tested_indices].T)[
        :, 1 : draw_count // _MIN_CHAIN_LENGTH + 1
    ]
    lags = np.arange(1, correlations.shape[1] + 1)
    # The highest peak of the sum is the chain count; its multiples are lower.
    chain_count = xp.argmax(xp.sum(correlations * xp.abs(correlations), 0)) + 1
    peaks = correlations[:, chain_count - 1]
    background = xp.max(xp.where(lags < chain_count, xp.abs(correlations), 0), 1)
    is_interleaved = xp.any(peaks > xp.maximum(2 * background, _MIN_SIGNIFICANCE / np.sqrt(draw_count)))
    chain_index = xp.arange(draw_count) % xp.where(is_interleaved, chain_count, 1)
    return xp.asarray(draws)[xp.argsort(chain_index, stable=True)]


def _compute_rank_autocorrelation(rows: NumericArray) -> NumericArray:
    """Return each row's autocorrelation by lag, from its decile indices, which are robust to outliers."""
    xp, draw_count = get_array_module(), rows.shape[1]
    rows = jax.lax.stop_gradient(rows) if isinstance(rows, jax.core.Tracer) else rows
    deciles = xp.sort(rows, 1)[:, np.arange(1, 10) * draw_count // 10]
    ranks = xp.sum(rows[:, None] > deciles[..., None], 1)
    size = 2 ** (draw_count + draw_count // _MIN_CHAIN_LENGTH).bit_length()
    covariances = xp.fft.irfft(xp.abs(xp.fft.rfft(ranks - ranks.mean(1, keepdims=True), size)) ** 2, size)
    return covariances / xp.maximum(covariances[:, :1], 1e-9)
