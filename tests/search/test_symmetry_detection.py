import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.structure import LabelSymmetry, ModelStructure
from bayesjax.numerics.precision import full_precision
from bayesjax.search.structure_detection import detect_structure
from bayesjax.search.symmetry_detection import fold_labels

KEY = jax.random.key(0)
SYMMETRY = LabelSymmetry(3, (("means", 0), ("weights", 0)))
POINTS = np.random.default_rng(0).normal(size=(16, 5))


def build_mixture(prior_means):
    return bj.Model(
        {"means": bj.real(3), "weights": bj.simplex(3)}, compute_prior, compute_likelihood, prior_means
    )


def compute_prior(params, prior_means):
    return -jnp.sum((params["means"] - prior_means) ** 2)


def compute_likelihood(params, _):
    return jnp.log(params["weights"] @ jnp.exp(-(params["means"] ** 2)))


@jax.jit
def fold_points(model, structure):
    folded = fold_labels(model, structure, POINTS, True)[0]
    points = folded.fold(POINTS)
    return folded.is_active, jax.vmap(folded.log_density)(points) - jax.vmap(model.log_density)(points)


@pytest.mark.parametrize(("prior_means", "is_symmetric"), [(np.zeros(3), True), (np.arange(3.0), False)])
def test_symmetry_is_detected_and_verified_only_for_exchangeable_prior(prior_means, is_symmetric):
    model, prior_scan = build_mixture(prior_means), PriorScan(np.zeros(5), np.ones(5), np.zeros(5, bool))
    with full_precision(float64=True):
        symmetries = detect_structure(KEY, model, prior_scan, model.structure)[0].symmetries
        is_active, log_factors = fold_points(model, ModelStructure(symmetries=(SYMMETRY,), is_complete=True))
    assert [(each.label_count, each.axes) for each in symmetries] == [(3, SYMMETRY.axes)] * is_symmetric
    assert is_active == is_symmetric
    np.testing.assert_allclose(log_factors, np.log(6) * is_symmetric, atol=1e-9)


@pytest.mark.parametrize(("is_complete", "expected_count"), [(True, 0), (False, 12)])
def test_fold_labels_tests_candidates_only_if_structure_is_incomplete(is_complete, expected_count):
    counts, structure = [], ModelStructure(is_complete=is_complete)
    jax.eval_shape(lambda: counts.append(fold_labels(build_mixture(np.zeros(3)), structure, POINTS, True)[1]))
    assert counts == [expected_count]
