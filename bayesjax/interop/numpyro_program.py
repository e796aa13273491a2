"""A NumPyro function run at given parameters, and the densities, supports and sampler that it defines."""

import annotationlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions, handlers
from numpyro.distributions import Distribution, biject_to
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform
from numpyro.primitives import Messenger

from bayesjax.core.inputs import as_array
from bayesjax.core.labeled_inputs import is_frame, is_labeled, read_column
from bayesjax.core.model import Params
from bayesjax.core.priors import correct_support
from bayesjax.interop.numpyro_arguments import Argument, Data, restore_key_order
from bayesjax.interop.sites import SiteError, check_broadcast, check_data_names
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray, PyTree

type Site = dict[str, Any]
type ModelFunction = Callable[..., object]
type Mask = bool | NumericArray


def get_signature(fn: ModelFunction) -> inspect.Signature:
    """Return the signature of `fn` without evaluating annotations, which may name a missing import."""
    return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)


@dataclasses.dataclass(frozen=True)
class Program:
    """A NumPyro function and its fixed arguments.

    Attributes:
        key_orders: For each traced argument, the order of its dict keys.
        identity: Equal for programs that may share compiled code.
    """

    fn: ModelFunction
    fixed: dict[str, Argument] = dataclasses.field(compare=False)
    key_orders: dict[str, PyTree] = dataclasses.field(compare=False)
    identity: Hashable

    def run(self, params: Params, data: Data) -> dict[str, Site]:
        """Return the sample sites. A latent site that is not in `params` takes any point of its support."""
        step_ranks = {}

        def select_value(site: Site) -> Array | None:
            if site["type"] != "sample":
                return None
            step_ranks[site["name"]] = len(site["fn"].shape())
            return None if site["is_observed"] else _select_latent_value(params, site)

        # Unlike a custom handler, `substitute` also reaches the sites inside `scan` and `cond`.
        sites = self._trace(data, handlers.substitute(substitute_fn=select_value))
        return {
            name: site | {"is_scanned": len(site["fn"].shape()) > step_ranks[name]}
            for name, site in sites.items()
        }

    def sample(self, key: Array, data: Data) -> dict[str, Site]:
        """Return the sample sites, with each latent site drawn from its distribution."""
        return self._trace(data, handlers.seed(rng_seed=key))

    def _trace(self, data: Data, handler: Messenger) -> dict[str, Site]:
        check_data_names(data, self.key_orders)
        call = get_signature(self.fn).bind_partial()
        call.arguments.update(self.fixed)
        call.arguments.update({name: restore_key_order(data[name], self.key_orders[name]) for name in data})
        with handlers.trace() as sites, handler, _SiteValidator():
            self.fn(*call.args, **call.kwargs)
        for name, site in sites.items():
            if site["type"] == "param" and name.removesuffix("centered") + "decentered" not in sites:
                raise SiteError(_describe_param_site(name))
        return {name: site for name, site in sites.items() if site["type"] == "sample"}


class _SiteValidator(Messenger):
    """Reject the sites that leave the evidence undefined, and convert observed series and lists to arrays."""

    def process_message(self, site: Site) -> None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise SiteError(f"fn subsamples the plate {site['name']!r}; the evidence needs all rows")
        # The evidence does not depend on the parameter of LocScaleReparam.
        if site["type"] == "param" and not site["name"].endswith("_centered"):
            raise SiteError(_describe_param_site(site["name"]))
        if site["type"] == "sample" and (is_labeled(value := site["value"]) or isinstance(value, list)):
            site["value"] = (
                read_column(value)
                if is_labeled(value) and not is_frame(value)
                else as_array(value, site["name"])
            )


def _describe_param_site(name: str) -> str:
    return f"fn has the numpyro.param site {name!r}; give it a prior, or pass it as an argument"


def _select_latent_value(params: Params, site: Site) -> Array:
    shape, base = site["fn"].shape(site["kwargs"]["sample_shape"]), unwrap_distribution(site["fn"])[0]
    if isinstance(base, distributions.Delta):
        return jnp.broadcast_to(base.v, shape)
    if (value := params.get(site["name"])) is None:
        return site["fn"].support.feasible_like(jnp.zeros(shape, int if site["fn"].is_discrete else float))
    # Inside `scan`, the value has a leading axis of steps.
    if shape not in (jnp.shape(value), jnp.shape(value)[1:]):
        raise SiteError(
            f"the latent site {site['name']!r} has shape {shape} with this data, but the parameter has shape "
            f"{jnp.shape(value)}; convert the model again"
        )
    return value


def unwrap_distribution(distribution: Distribution) -> tuple[Distribution, Mask]:
    """Return the distribution inside any `expand`, `to_event` and `mask`, and the mask of its batch.

    The mask is the Python value True if there is none, and False for ``mask(False)``.
    """
    wrappers = (
        distributions.ExpandedDistribution,
        distributions.Independent,
        distributions.MaskedDistribution,
    )
    if not isinstance(distribution, wrappers):
        return distribution, True
    base, mask = unwrap_distribution(distribution.base_dist)
    if not isinstance(distribution, distributions.MaskedDistribution) or mask is False:
        return base, mask
    # The mask has no public attribute. It is the other child of the pytree, unless it is a Python boolean.
    children = [child for child in distribution.tree_flatten()[0] if child is not distribution.base_dist]
    if (outer_mask := children[0]) is None:
        return base, False
    outer_mask = append_axes(outer_mask, distribution.event_dim - base.event_dim)
    return base, outer_mask if mask is True else mask & outer_mask


def append_axes(mask: Mask, axis_count: int) -> Mask:
    """Return `mask` with `axis_count` more trailing axes of length 1, unless it is a scalar."""
    return mask.reshape(mask.shape + (1,) * axis_count) if not isinstance(mask, bool) and mask.ndim else mask


def is_factor(site: Site) -> bool:
    """Whether `numpyro.factor` created the site."""
    return isinstance(unwrap_distribution(site["fn"])[0], distributions.Unit)


def get_support(site: Site) -> Constraint:
    """Return the constraint on the site's value, for the distribution inside any `to_event`."""
    support, rank = correct_support(unwrap_distribution(site["fn"])[0]).support, jnp.ndim(site["value"])

    def align_bound(bound: Array) -> Array:
        # `scan` stacks the bounds without the axes that would make them broadcast against the value.
        shape = jnp.shape(bound)
        return bound.reshape(shape[:1] + (1,) * (rank - len(shape)) + shape[1:]) if shape else bound

    return jax.tree.map(align_bound, support) if site["is_scanned"] else support


def compute_log_density(site: Site) -> Array:
    """Return the sum of the site's masked and scaled log densities."""
    distribution, value = correct_support(site["fn"]), site["value"]
    if site["is_observed"] and not is_factor(site):
        event_dim = unwrap_distribution(distribution)[0].event_dim
        value_shape, batch_shape = (s[: len(s) - event_dim] for s in (jnp.shape(value), distribution.shape()))
        try:
            term_shape = np.broadcast_shapes(value_shape, batch_shape)
        except ValueError:
            term_shape = value_shape  # `log_prob` decides whether the shapes are compatible.
        check_broadcast(site["name"], value_shape, term_shape)
    log_prob = distribution.log_prob(value)
    return jnp.sum(log_prob if site["scale"] is None else log_prob * site["scale"])


@dataclasses.dataclass(frozen=True)
class SiteRoles:
    """The sites whose density does not follow the rule: latent in the prior, observed in the likelihood.

    Attributes:
        omitted: Latent sites that nothing depends on, which are integrated out.
        prior_factors: Observed sites and factors that belong to the prior.
        padded: Latent sites whose masked entries have no effect. Those entries get a proper density.
        imputed: Latent sites under ``mask(False)`` that are entries of an observed value. Their unmasked
            density is added to the prior and subtracted from the likelihood.
    """

    omitted: frozenset[str] = frozenset()
    prior_factors: frozenset[str] = frozenset()
    padded: frozenset[str] = frozenset()
    imputed: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class LogDensity:
    """The log prior or the log likelihood of a program."""

    program: Program
    roles: SiteRoles
    is_prior: bool

    def __call__(self, params: Params, data: Data) -> Array:
        total = jnp.zeros(())
        for name, site in self.program.run(params, data).items():
            is_in_prior = not site["is_observed"] or name in self.roles.prior_factors
            if is_in_prior == self.is_prior and name not in self.roles.omitted:
                total += compute_log_density(site)
            if name in self.roles.padded and self.is_prior:
                total += _compute_padding_density(site)
            if name in self.roles.imputed:
                total += (1 if self.is_prior else -1) * jnp.sum(
                    unwrap_distribution(site["fn"])[0].log_prob(site["value"])
                )
        return total


def _compute_padding_density(site: Site) -> Array:
    """Return the log density that makes the masked entries standard normal in unconstrained coordinates."""
    (base, mask), value = unwrap_distribution(site["fn"]), site["value"]
    bijection = biject_to(get_support(site))
    unconstrained, batch_shape = bijection.inv(value), value.shape[: value.ndim - base.event_dim]
    terms = jax.scipy.stats.norm.logpdf(unconstrained), -bijection.log_abs_det_jacobian(unconstrained, value)
    return jnp.sum(jnp.where(mask, 0, sum(term.reshape(*batch_shape, -1).sum(-1) for term in terms)))


@dataclasses.dataclass(frozen=True)
class PriorSampler:
    """Draws of the parameters `names` from the prior."""

    program: Program
    names: tuple[str, ...]

    def __call__(self, key: Array, data: Data) -> Params:
        sites = self.program.sample(key, data)
        return {name: sites[name]["value"] for name in self.names}


@dataclasses.dataclass(frozen=True)
class DependentSupport:
    """The support of a site as a function of the earlier parameters and the data."""

    program: Program
    name: str
    is_recursive: bool

    def __call__(self, preceding_params: Params, data: Data) -> Constraint | _RecursiveBijection:
        if self.is_recursive:
            return _RecursiveBijection(self, preceding_params, data)
        return get_support(self.program.run(preceding_params, data)[self.name])


@frozen
class _RecursiveBijection:
    """The bijection of a site in `scan` whose bounds depend on its own value at earlier steps."""

    support: DependentSupport = static()
    preceding_params: Params
    data: Data

    def __call__(self, unconstrained: Array) -> Array:
        # After k iterations the first k steps are final.
        return jax.lax.fori_loop(
            0, len(unconstrained), lambda _, value: self._build_bijection(value)(unconstrained), unconstrained
        )

    def log_abs_det_jacobian(self, unconstrained: Array, value: Array) -> Array:
        """The Jacobian is triangular, so its determinant is the product of those of the steps."""
        return self._build_bijection(value).log_abs_det_jacobian(unconstrained, value)

    def inv(self, value: Array) -> Array:
        return self._build_bijection(value).inv(value)

    def _build_bijection(self, value: Array) -> Transform:
        name = self.support.name
        return biject_to(
            get_support(self.support.program.run(self.preceding_params | {name: value}, self.data)[name])
        )
