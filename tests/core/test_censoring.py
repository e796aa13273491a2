import jax
import numpy as np
import pytest

from bayesjax.core.censoring import snap_to_limits

LATENT = np.random.default_rng(0).normal(0.3, 1, 60)
STORAGE = {
    "float32": lambda y: y.astype("float32").astype(float),
    "float16": lambda y: y.astype("float16").astype(float),
    "truncated": lambda y: np.trunc(1000 * y) / 1000,
    "6 decimals": lambda y: y.round(6),
    "2 decimals in float32": lambda y: y.round(2).astype("float32").astype(float),
    "4 significant digits": lambda y: np.array([float(f"{value:.4g}") for value in y]),
}


@pytest.mark.parametrize("store", STORAGE.values(), ids=STORAGE)
@pytest.mark.parametrize(
    "lower", [np.log(0.5), 0.1, np.sort(LATENT)[:2].mean(), np.linspace(-1, 0.5, 60) / 0.7]
)
def test_rounded_response_is_censored_at_both_limits(store, lower):
    upper = np.log(5)
    y = store(np.clip(LATENT, lower, upper))
    snapped = snap_to_limits(y, lower, upper)
    assert np.array_equal(snapped == lower, y == store(np.broadcast_to(lower, y.shape)))
    assert np.array_equal(snapped == upper, upper < LATENT)
    assert np.array_equal(
        snapped[(snapped > lower) & (snapped < upper)], y[(snapped > lower) & (snapped < upper)]
    )


@pytest.mark.parametrize("lower", [np.log(0.5), np.linspace(-1, 0.5, 60) / 0.7])
def test_rounded_limit_is_matched_to_exact_response(lower):
    snapped = snap_to_limits(np.maximum(LATENT, lower), np.round(lower, 4), np.inf)
    assert np.array_equal(snapped == np.round(lower, 4), lower > LATENT)


@pytest.mark.parametrize(
    "y",
    [np.append(np.abs(LATENT), 1e-9), np.maximum(30 * LATENT, 0).round(), np.repeat([1.0, 2, 3], [9, 2, 2])],
)
def test_observed_values_near_the_limit_are_unchanged(y):
    assert np.array_equal(snap_to_limits(y, 0.0, np.inf), y)


def test_ties_too_far_from_the_limit_raise():
    with pytest.raises(ValueError, match=r"tied at -0\.69314.*lower = -0\.7\b"):
        snap_to_limits(np.maximum(LATENT, np.log(0.5)), -0.7, np.inf)
    with pytest.raises(ValueError, match="beyond the censoring point"):
        snap_to_limits(LATENT, 0.0, np.inf)


def test_traced_response_follows_the_same_rule():
    lower, snap = np.log(0.5), jax.jit(lambda y, lower: snap_to_limits(y, lower, np.inf))
    y = np.maximum(LATENT, lower)
    assert np.array_equal(snap(y.round(3), lower) == lower, lower > LATENT)
    assert np.array_equal(np.isnan(snap(y, -0.7)), lower > LATENT)
