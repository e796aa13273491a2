import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(20, 3)) @ (np.eye(3) + 0.3) + 0.5
Y = 0.3 * X[:, 0] + 0.4 * X[:, 1] > GENERATOR.normal(size=20)
PRIOR = {"prior_mean": 0.4, "prior_sd": 0.8}
NODES, WEIGHTS = special.roots_hermitenorm(7)


def integrate_models(X, log_cdf, groups):
    """Inclusion probabilities, mean coefficients and the first row's P(y = 1), for a uniform model prior."""
    log_evidences, summaries = [], []
    for model in itertools.product([False, True], repeat=len(groups)):
        columns = list(itertools.chain(*itertools.compress(groups, model)))
        design = np.c_[np.ones(len(X)), X[:, columns]]
        grid = np.array(list(itertools.product(range(len(NODES)), repeat=design.shape[1])))
        centre, root = np.zeros(design.shape[1]), 2 * np.linalg.cholesky(np.linalg.inv(design.T @ design))
        for _ in range(4):
            beta = centre + NODES[grid] @ root.T
            terms = log_cdf(beta @ design.T * (2 * Y - 1)).sum(1)
            terms += stats.norm.logpdf(beta, *PRIOR.values()).sum(1)
            terms += np.sum(np.log(WEIGHTS[grid]) + NODES[grid] ** 2 / 2, 1) + np.linalg.slogdet(root)[1]
            weights = special.softmax(terms)
            centre = weights @ beta
            root = np.linalg.cholesky(np.atleast_2d(np.cov(beta.T, aweights=weights, ddof=0)))
        log_evidences.append(special.logsumexp(terms))
        probability = weights @ np.exp(log_cdf(beta @ design[0]))
        summaries.append(np.r_[np.isin(range(3), columns), centre[1:] @ np.eye(3)[columns], probability])
    return np.split(special.softmax(log_evidences) @ summaries, [3, 6])


def test_standardized_probit_matches_quadrature():
    design, sds = 100 * X - 7, 100 * X.std(0, ddof=1)
    result = bj.selection.probit(KEY, design, Y, "uniform", groups=[0, 1, 0], tol=0.01, **PRIOR)
    standardized = (design - design.mean(0)) / sds
    inclusion, mean, probability = integrate_models(standardized, special.log_ndtr, [[0, 2], [1]])
    assert result.status is bj.Status.OK
    assert np.all(np.abs(result.inclusion_probability - inclusion) < 4 * result.stderr)
    np.testing.assert_allclose(result.coefficient_mean * sds, mean, atol=0.015)
    np.testing.assert_allclose(result.predict(KEY, design[:1]).mean, probability, atol=0.01)


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (2 * Y, {}, "only 0 and 1"),
        (Y, {"prior_sd": 0}, "prior_sd must be positive"),
        (Y, {"prior_mean": [0, 0]}, "or 4"),
    ],
)
def test_invalid_argument_raises(y, settings, message):
    with pytest.raises(ValueError, match=message):
        bj.selection.probit(KEY, X, y, **settings)
