import jax
import numpy as np
import pytest

from bayesjax.numerics.weights import WeightAccumulator, summarize

summarize = jax.jit(summarize)
UNIFORM = np.random.default_rng(0).random((32, 1024))


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_recovers_tail_shape(shape):
    summary = summarize(-shape * np.log(UNIFORM))
    tail_size = 3 * np.sqrt(UNIFORM.size)
    assert abs(summary.pareto_k - shape) < 4 * (1 + shape) / np.sqrt(tail_size)
    assert summary.is_heavy_tailed() == (shape > 0.7)


@pytest.mark.parametrize("log_weights", [0 * UNIFORM, np.where(UNIFORM < 0.03, 0, -np.inf)])
def test_tied_weights_are_not_classified_as_heavy_tailed(log_weights):
    summary = summarize(log_weights)
    assert not summary.is_heavy_tailed()
    assert summary.log_mean == pytest.approx(np.log(np.exp(log_weights).mean()), abs=1e-5)


def test_extreme_and_nan_weights_are_detected():
    assert summarize(1e4 * UNIFORM**9).is_heavy_tailed()
    assert summarize(np.where(UNIFORM < 0.01, np.nan, 0)).invalid_count == (UNIFORM < 0.01).sum()


def test_accumulating_in_two_batches_equals_one_batch():
    add, get_summary = jax.jit(WeightAccumulator.add), jax.jit(WeightAccumulator.summary)
    initial = WeightAccumulator.empty(32)
    actual = get_summary(add(add(initial, UNIFORM[:, :512]), UNIFORM[:, 512:]))
    np.testing.assert_allclose(actual, get_summary(add(initial, UNIFORM)), rtol=2e-3, equal_nan=False)
    assert actual.log_mean == pytest.approx(np.log(np.exp(UNIFORM).mean()), abs=1e-5)
