import jax
import numpy as np
import pytest
from scipy import special

import bayesjax as bj
from bayesjax.sun.mixture import Mixture

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
PRIOR = bj.sun.normal(0.0, 1.5)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
UNIT, ATTRIBUTES, LABELS = RNG.normal(size=(10, 1)), RNG.normal(size=(10, 3, 2)), np.arange(10) % 3


def compute_argmax_probabilities(utilities, sds):
    """Class probabilities under independent errors; classes are the second axis, and points the third."""
    noisy_utilities = utilities[..., None] + np.reshape(sds, (-1, 1, 1)) * NODES
    win_probabilities = special.ndtr(
        (noisy_utilities[:, :, None] - utilities[:, None, :, :, None]) / np.reshape(sds, (-1, 1, 1))
    )
    return np.where(np.eye(len(sds), dtype=bool)[:, :, None, None], 1, win_probabilities).prod(2) @ WEIGHTS


def compute_class_probabilities(kind, b, sds):
    if kind == "discrete_choice":
        return compute_argmax_probabilities(ATTRIBUTES @ b, sds)
    first, second = UNIT * b[0], UNIT * b[1]
    if kind == "class_specific":
        return compute_argmax_probabilities(np.stack([first, second, 0 * first], 1), sds)
    passed = special.ndtr(-first)
    return np.stack([special.ndtr(first), passed * special.ndtr(second), passed * special.ndtr(-second)], 1)


@pytest.mark.parametrize(
    ("kind", "sds"), [("class_specific", None), ("sequential", None), ("discrete_choice", [1, 0.7, 1.4])]
)
def test_likelihood_and_prediction_at_a_point_match_quadrature(kind, sds):
    X, point = ATTRIBUTES if kind == "discrete_choice" else UNIT, np.array([0.7, -0.4])
    # An error that every class shares changes no choice.
    cov = None if sds is None else np.diag(np.square(sds)) + 0.3
    posterior = bj.sun.multinomial_probit(X, LABELS, prior=PRIOR, kind=kind, cov=cov)
    expected = compute_class_probabilities(kind, point[:, None], sds or [1, 1, 1])[..., 0]
    log_likelihood = jax.jit(posterior.likelihood.log_value)(point)
    assert log_likelihood == pytest.approx(np.log(expected[np.arange(10), LABELS]).sum(), abs=1e-3)
    point_mass = Mixture(np.ones(1), point[None], np.eye(2), np.zeros(2), None)
    np.testing.assert_allclose(posterior.family.predict(point_mass, X), expected, atol=1e-4)


def test_a_later_batch_may_lack_a_class():
    first = bj.sun.multinomial_probit(UNIT, LABELS, prior=PRIOR)
    assert bj.sun.multinomial_probit(UNIT, 0 * LABELS, prior=first).latent_dim == 40
    assert bj.sun.multinomial_probit(UNIT, LABELS, prior=PRIOR, num_classes=5).dim == 4


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        (UNIT, LABELS, {"kind": "nested"}, "kind must be"),
        (UNIT, LABELS - 1, {}, "found -1"),
        (UNIT, LABELS / 2, {}, "found 0.5"),
        (UNIT, LABELS * 100, {}, "the limit is 30"),
        (UNIT, LABELS, {"cov": np.ones((3, 3))}, "cov must be positive definite"),
        (UNIT, LABELS, {"kind": "sequential", "cov": np.eye(3)}, "does not apply"),
        (UNIT, LABELS, {"kind": "discrete_choice"}, "rows, outcomes, columns"),
        (ATTRIBUTES, np.arange(len(LABELS)) % 4, {"kind": "discrete_choice"}, "from 0 to 2 or from 1 to 3"),
    ],
)
def test_invalid_input_raises(X, y, options, message):
    with pytest.raises(ValueError, match=message):
        bj.sun.multinomial_probit(X, y, prior=PRIOR, **options)
