import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms

from bayesjax.core.bounds import get_bounds
from bayesjax.core.priors import correct_support, is_normalized

WEIGHTS = dist.Categorical(np.array([0.3, 0.7]))
SHIFT = transforms.AffineTransform(2.0, 3.0)


class UnnormalizedNormal(dist.Normal):
    def log_prob(self, value):
        return -(value**2) / 2


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (dist.HalfCauchy(np.ones(2)).expand([3, 2]).to_event(1), True),
        (dist.TruncatedNormal(low=1.0), True),
        (dist.FoldedDistribution(dist.StudentT(3.0)), True),
        (dist.MixtureGeneral(WEIGHTS, [dist.Normal(), dist.Cauchy()]), True),
        (dist.TransformedDistribution(dist.Normal(np.zeros(3)), transforms.OrderedTransform()), True),
        (dist.TransformedDistribution(dist.Normal(), [SHIFT, transforms.ExpTransform()]), True),
        (dist.TransformedDistribution(dist.Normal(), transforms.AbsTransform()), False),
        (dist.TransformedDistribution(dist.HalfNormal(), SHIFT), False),
        (dist.MixtureGeneral(WEIGHTS, [dist.Uniform(0, 1.0), dist.Uniform(0, 5.0)]), False),
        (dist.ImproperUniform(constraints.interval(0.0, 10.0), (), ()), False),
        (dist.Normal().mask(False).expand([2]), False),
        (dist.HurdleGamma(0.4, 2.0, 1.0), False),
        (dist.Delta(1.0), False),
        (UnnormalizedNormal(), False),
    ],
)
def test_is_normalized_accepts_only_known_distributions(prior, expected):
    assert is_normalized({"x": prior}) == expected


@pytest.mark.parametrize(
    ("prior", "expected_bounds"),
    [
        (dist.MixtureGeneral(WEIGHTS, [dist.Uniform(0, 1.0), dist.Uniform(2.0, 5.0)]).expand([2]), (0, 5)),
        (dist.MixtureGeneral(WEIGHTS, [dist.Pareto(2.0, 3.0), dist.Pareto(1.0, 3.0)]), (1, None)),
        (dist.TransformedDistribution(dist.Beta(2.0, 2.0), SHIFT), (2, 5)),
        (dist.TransformedDistribution(dist.LogNormal(), SHIFT), (2, None)),
        (dist.TransformedDistribution(dist.HalfNormal(), transforms.AffineTransform(1.0, -2.0)), (None, 1)),
        (dist.TransformedDistribution(dist.Exponential(), transforms.SigmoidTransform()), (0.5, 1)),
    ],
)
def test_correct_support_returns_true_bounds(prior, expected_bounds):
    assert get_bounds(correct_support(prior).support) == expected_bounds


def test_corrected_mixture_density_excludes_components_outside_their_support():
    components = [dist.Uniform(0, 1.0, validate_args=False), dist.Uniform(2.0, 5.0, validate_args=False)]
    prior = correct_support(dist.MixtureGeneral(WEIGHTS, components))
    density = np.exp(jax.jit(prior.log_prob)(np.array([0.5, 1.5, 3.0])))
    np.testing.assert_allclose(density, [0.3, 0, 0.7 / 3], rtol=1e-6)
