"""A prior given as a dict of independent NumPyro distributions."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from numpyro import distributions
lazy from numpyro.distributions import Distribution, constraints, transforms

from bayesjax.core.bounds import Bounds, Constraint, get_bounds
from bayesjax.core.supports import Support
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import PyTree, Real

# NumPyro classes whose density has mass 1 on their declared support for all valid arguments.
_NORMALIZED_CLASSES = frozenset(
    """AsymmetricLaplace AsymmetricLaplaceQuantile Beta BetaProportion CAR Cauchy Chi2 CirculantNormal Dagum
    Dirichlet DoublyTruncatedPowerLaw Exponential Gamma GaussianCopulaBeta GaussianRandomWalk
    GaussianStateSpace Gompertz Gumbel HalfCauchy HalfNormal InverseGamma InverseWishart
    InverseWishartCholesky Kumaraswamy LKJ LKJCholesky Laplace LeftTruncatedDistribution LeftTruncatedGamma
    Levy LogNormal LogUniform Logistic LowRankMultivariateNormal LowerTruncatedPowerLaw MatrixNormal
    MultivariateNormal MultivariateStudentT Normal Pareto RelaxedBernoulliLogits RightTruncatedDistribution
    RightTruncatedGamma SoftLaplace StudentT TwoSidedTruncatedDistribution TwoSidedTruncatedGamma Uniform
    VonMises Weibull Wishart WishartCholesky ZeroSumNormal""".split()  # noqa: SIM905
)
# NumPyro transforms that map the whole of a real space one-to-one onto their declared codomain.
_REAL_BIJECTIONS = frozenset(
    """AffineTransform CorrCholeskyTransform ExpTransform IdentityTransform LowerCholeskyAffine
    LowerCholeskyTransform OrderedTransform PermuteTransform ReshapeTransform SigmoidTransform
    SoftplusTransform StickBreakingTransform""".split()  # noqa: SIM905
)
_MONOTONE_TRANSFORMS = frozenset(
    ["AffineTransform", "ExpTransform", "PowerTransform", "SigmoidTransform", "SoftplusTransform"]
)


def get_supports(priors: Mapping[str, Distribution]) -> dict[str, Support]:
    """Return the support of each distribution."""
    if not isinstance(priors, Mapping):
        raise ValueError(f"priors must be a dict of NumPyro distributions; got {type(priors).__name__}")
    for name, prior in priors.items():
        if not isinstance(prior, Distribution):
            raise ValueError(f"priors[{name!r}] must be a NumPyro distribution; got {prior!r}")
        if prior.is_discrete:
            raise ValueError(f"priors[{name!r}] is discrete; sum it out in the likelihood")
    return {name: Support.of(correct_support(prior).support, prior.shape()) for name, prior in priors.items()}


def correct_support(prior: Distribution) -> Distribution:
    """Return `prior`, or an equivalent distribution if NumPyro declares the wrong support for it.

    `MixtureGeneral` declares its first component's support, and `TransformedDistribution` declares the
    codomain of its last transform whatever the support of its base. Use both the support and the `log_prob`
    of the result.
    """
    match _get_class_name(prior):
        case "ExpandedDistribution" if (base := correct_support(prior.base_dist)) is not prior.base_dist:
            return base.expand(prior.batch_shape)
        case "Independent" if (base := correct_support(prior.base_dist)) is not prior.base_dist:
            return base.to_event(prior.reinterpreted_batch_ndims)
        case "MixtureGeneral" if not prior.event_shape and not _has_common_support(prior):
            components = [correct_support(component) for component in prior.component_distributions]
            if (support := _compute_hull([component.support for component in components])) is not None:
                return distributions.MixtureGeneral(prior.mixing_distribution, components, support=support)
        case "TransformedDistribution" if not prior.event_shape and not _is_normalized_distribution(prior):
            if (support := _compute_image(prior)) is not None:
                identity = transforms.AffineTransform(0.0, 1.0, domain=support)
                return distributions.TransformedDistribution(prior, identity)
    return prior


def can_sample(priors: Mapping[str, Distribution]) -> bool:
    """Whether every distribution has a sampler."""
    try:
        jax.eval_shape(lambda: sample_prior(priors, jax.random.key(0), None))
    except NotImplementedError:
        return False
    return True


def is_normalized(priors: Mapping[str, Distribution]) -> bool:
    """Whether every distribution is known to have mass 1 on its declared support.

    False means unknown, as for a user's subclass, and leaves the prior to the numerical check.
    """
    return all(map(_is_normalized_distribution, priors.values()))


def compute_log_prior(priors: Mapping[str, Distribution], params: dict[str, Array], data: PyTree) -> Array:
    """Return the joint log density."""
    terms = (jnp.sum(correct_support(prior).log_prob(params[name])) for name, prior in priors.items())
    return sum(terms, jnp.zeros(()))


def sample_prior(priors: Mapping[str, Distribution], key: Array, data: PyTree) -> dict[str, Array]:
    """Return one joint draw."""
    keys = jax.random.split(key, len(priors))
    return {name: priors[name].sample(site_key) for name, site_key in zip(sorted(priors), keys, strict=True)}


def _is_normalized_distribution(prior: Distribution) -> bool:
    match _get_class_name(prior):
        case "ExpandedDistribution" | "Independent":
            return _is_normalized_distribution(prior.base_dist)
        case "FoldedDistribution":
            return _is_real(prior.base_dist.support) and _is_normalized_distribution(prior.base_dist)
        case "MixtureSameFamily":
            return _is_normalized_distribution(prior.component_distribution)
        case "MixtureGeneral":
            components = prior.component_distributions
            return _has_common_support(prior) and all(map(_is_normalized_distribution, components))
        case "TransformedDistribution":
            domains = [prior.base_dist.support, *(transform.codomain for transform in prior.transforms[:-1])]
            return _is_normalized_distribution(prior.base_dist) and all(
                _get_class_name(transform) in _REAL_BIJECTIONS
                and _is_real(domain)
                and _is_real(transform.domain)
                for transform, domain in zip(prior.transforms, domains, strict=True)
            )
        case name:
            return name in _NORMALIZED_CLASSES


def _get_class_name(value: object) -> str | None:
    """Return the name of the class of `value` if NumPyro defines it, and None for a user's class."""
    return type(value).__name__ if type(value).__module__.startswith("numpyro.") else None


def _is_real(constraint: Constraint) -> bool:
    if hasattr(constraint, "base_constraint"):
        return _is_real(constraint.base_constraint)
    return isinstance(constraint, type(constraints.real))


def _get_interval(constraint: Constraint) -> Bounds | None:
    return (None, None) if _is_real(constraint) else get_bounds(constraint)


def _has_common_support(mixture: Distribution) -> bool:
    """Whether the mixture and all its components declare one support that has no parameters."""
    supports = [mixture.support, *(component.support for component in mixture.component_distributions)]
    return len(set(map(jax.tree.structure, supports))) == 1 and not jax.tree.leaves(supports)


def _compute_hull(supports: list[Constraint]) -> Constraint:
    """Return the smallest interval constraint that contains `supports`, or None if one is no interval."""
    bounds = [_get_interval(support) for support in supports]
    if any(pair is None for pair in bounds):
        return None
    xp = np if is_concrete(bounds) else jnp
    lower, upper = (
        None if any(bound is None for bound in side) else functools.reduce(combine, side)
        for side, combine in zip(zip(*bounds, strict=True), (xp.minimum, xp.maximum), strict=True)
    )
    return _make_constraint(lower, upper)


def _compute_image(prior: Distribution) -> Constraint:
    """Return the image of the base support under monotone transforms, or None if it is unknown."""
    bounds = _get_interval(correct_support(prior.base_dist).support)
    if bounds is None or not set(map(_get_class_name, prior.transforms)) <= _MONOTONE_TRANSFORMS:
        return None
    lower, upper = bounds
    for transform in prior.transforms:
        images: list[PyTree] = [None if bound is None else transform(bound) for bound in (lower, upper)]
        direction = getattr(transform, "scale", getattr(transform, "exponent", 1.0))
        if lower is not None and upper is not None:
            images = [jnp.minimum(*images), jnp.maximum(*images)]
        elif not is_concrete(direction) or np.ptp(np.sign(direction)):
            return None
        elif np.all(direction < 0):
            images.reverse()
        # An infinite bound maps to the bound of the transform's range.
        is_affine = _get_class_name(transform) == "AffineTransform"
        is_sigmoid = _get_class_name(transform) == "SigmoidTransform"
        limits = None if is_affine else 0.0, 1.0 if is_sigmoid else None
        lower, upper = (
            limit if image is None else image for image, limit in zip(images, limits, strict=True)
        )
    return _make_constraint(lower, upper)


def _make_constraint(lower: Real | None, upper: Real | None) -> Constraint:
    if lower is None:
        return constraints.real if upper is None else constraints.less_than(upper)
    return constraints.greater_than(lower) if upper is None else constraints.interval(lower, upper)
