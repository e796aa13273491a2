"""The assembly of a `Model` from the traced sites of a NumPyro function."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpyro import distributions

from bayesjax.core.labeled_inputs import read_column
from bayesjax.core.model import Model, Params
from bayesjax.core.priors import is_normalized
from bayesjax.core.supports import Support, interval
from bayesjax.interop.computations import OutputTrace, make_test_params
from bayesjax.interop.numpyro_arguments import Argument, Data, Split, collect_arrays, is_static_argument
from bayesjax.interop.numpyro_observations import (
    ObservationReader,
    check_observed_values,
    get_data_signature,
    read_observed_site,
)
from bayesjax.interop.numpyro_program import (
    DependentSupport,
    LogDensity,
    ModelFunction,
    PriorSampler,
    Program,
    Site,
    SiteRoles,
    compute_log_density,
    get_support,
    is_factor,
    unwrap_distribution,
)
from bayesjax.interop.sites import SiteError, declare_structure, is_prior_factor
from bayesjax.numerics.control import is_concrete, is_tracing
from bayesjax.numerics.types import PyTree


class _SiteSummary(NamedTuple):
    """The static properties of a sample site.

    Attributes:
        support: For a latent site that may be a parameter, its support; `depends` is not yet set.
        has_variable_support: Whether the support is computed from parameters, data or arrays.
        is_flat: Whether the density is constant: `ImproperUniform` or ``mask(False)``.
        is_masked: Whether an array masks some entries.
        plates: The name of the plate along each axis.
    """

    distribution: type
    is_observed: bool
    is_factor: bool
    is_discrete: bool
    is_flat: bool
    is_masked: bool
    is_scaled: bool
    is_normalized: bool
    shape: tuple[int, ...]
    support: Support | None
    has_variable_support: bool
    plates: tuple[str | None, ...]


def _summarize_site(name: str, site: Site) -> _SiteSummary:
    (base, mask), shape = unwrap_distribution(site["fn"]), jnp.shape(site["value"])
    is_discrete = base.is_discrete
    support = None
    if not (site["is_observed"] or is_discrete or isinstance(base, distributions.Delta)):
        support = Support.of(get_support(site), shape)
    plates = {frame.dim: frame.name for frame in site["cond_indep_stack"]}
    event_dim = site["fn"].event_dim
    return _SiteSummary(
        distribution=type(base),
        is_observed=site["is_observed"],
        is_factor=is_factor(site),
        is_discrete=is_discrete,
        is_flat=mask is False or isinstance(base, distributions.ImproperUniform),
        is_masked=not isinstance(mask, bool),
        is_scaled=site["scale"] is not None,
        is_normalized=not site["is_observed"] and is_normalized({name: base}),
        shape=shape,
        support=support,
        has_variable_support=any(not is_concrete(leaf) or np.ndim(leaf) for leaf in jax.tree.leaves(support)),
        plates=tuple(plates.get(axis) for axis in range(event_dim - len(shape), event_dim)),
    )


class Converter:
    """One traced split of a function's arguments. The constructor raises if the function rejects it."""

    def __init__(self, fn: ModelFunction, split: Split) -> None:
        is_hashable = all(map(is_static_argument, split.fixed.values()))
        identity = (tuple(split.fixed.items()), repr(split.key_orders)) if is_hashable else object()
        self.program, self.data = Program(fn, split.fixed, split.key_orders, identity), split.data
        self.sites: dict[str, _SiteSummary] = {}

        def summarize_sites(data: Data) -> None:
            sites = self.program.run({}, data)
            self.sites = {name: _summarize_site(name, site) for name, site in sites.items()}

        jax.eval_shape(summarize_sites, self.data)
        self.shapes = {
            name: site.shape
            for name, site in self.sites.items()
            if not site.is_observed and not issubclass(site.distribution, distributions.Delta)
        }
        self.trace = OutputTrace(self._read_sites, self.shapes, self.data)
        self.terms, self.observed, self.constraints = self.trace.outputs
        self.omitted = frozenset(filter(self._is_unused_imputation, self.shapes))
        if discrete_names := [
            name for name in self.shapes if self.sites[name].is_discrete and name not in self.omitted
        ]:
            raise SiteError(
                f"fn has the discrete latent site {discrete_names[0]!r}; marginalise or observe it"
            )
        self.supports = {name: self._build_support(name) for name in self.shapes if name not in self.omitted}
        if not self.supports:
            raise SiteError("fn has no latent sample sites")

    def convert(self, improper: set[str], normalize_prior: bool) -> Model:
        """Return the model, after checking its observed values."""
        is_eager = not is_tracing()
        if is_eager:
            self._check_values()
        roles = self._assign_roles(improper, is_eager)
        has_generative_prior = not roles.prior_factors and all(
            not site.is_scaled
            and (not site.is_flat or name in roles.imputed)
            and (not site.is_masked or name in roles.padded)
            for name, site in self.sites.items()
            if name in self.supports
        )
        latent_names = [
            name for name, site in self.sites.items() if not site.is_observed and name not in self.omitted
        ]
        priors = {name: (self.terms[name], self.constraints[name]) for name in self.supports}
        return Model(
            self.supports,
            LogDensity(self.program, roles, is_prior=True),
            LogDensity(self.program, roles, is_prior=False),
            self.data,
            self._build_sampler() if has_generative_prior and not roles.padded else None,
            tuple(improper),
            {name: self.sites[name].plates for name in self.supports if any(self.sites[name].plates)},
            normalize_prior=normalize_prior,
            prior_is_normalized=has_generative_prior and all(map(self._is_normalized, latent_names)),
            describe_observations=self._build_reader(roles) if is_eager else None,
            structure=declare_structure(self.supports, self.trace.find_parents(priors)),
        )

    def reduces_data(self) -> bool:
        """Whether the function reduces or indexes an array of the data before any parameter enters."""
        return self.trace.select(self.terms).reduces_data()

    def has_same_density(self, other: Converter) -> bool:
        """Whether two splits give the same log densities at a test point."""
        if self.shapes != other.shapes or self.terms.keys() != other.terms.keys():
            return False
        terms, other_terms = (list(converter._test_terms.values()) for converter in (self, other))
        return np.allclose(terms, other_terms, rtol=1e-9, atol=0, equal_nan=True)

    def _read_sites(self, params: Params, data: Data) -> tuple[dict[str, PyTree], ...]:
        """Return each site's log density, each observed site's values, and each site's support."""
        values = {name: x.astype(int) if self.sites[name].is_discrete else x for name, x in params.items()}
        sites = self.program.run(values, data)
        observed = {name: site for name, site in sites.items() if site["is_observed"] and not is_factor(site)}
        return (
            {name: compute_log_density(site) for name, site in sites.items()},
            {name: read_observed_site(site) for name, site in observed.items()},
            {name: get_support(site) for name, site in sites.items() if not is_factor(site)},
        )

    @functools.cached_property
    def _test_params(self) -> Params:
        with jax.core.eval_context():
            return jax.jit(functools.partial(make_test_params, self.supports))(self.data)

    @functools.cached_property
    def _test_terms(self) -> dict[str, np.ndarray]:
        terms = {name: term for name, term in self.terms.items() if name not in self.omitted}
        return self.trace.select(terms).evaluate(self.data, self._test_params)

    def _is_normalized(self, name: str) -> bool:
        """Whether a latent site has mass 1. Two bounds that depend on parameters may cross."""
        bounds = jax.tree.leaves(self.constraints[name])
        return self.sites[name].is_normalized and not (
            len(bounds) > 1 and self.trace.select(bounds).parameters
        )

    def _is_obs_mask_site(self, name: str) -> bool:
        return name.endswith("_unobserved") and name.removesuffix("unobserved") + "observed" in self.observed

    def _is_unused_imputation(self, name: str) -> bool:
        """Whether `obs_mask` created the site and no other site depends on it."""
        other_terms = [term for other, term in self.terms.items() if other != name]
        return self._is_obs_mask_site(name) and name not in self.trace.select(other_terms).parameters

    def _is_unwrapped_angle(self, name: str) -> bool:
        """Whether `CircularReparam` created the site, whose periodic density is in a factor."""
        return name.endswith("_unwrapped") and name.removesuffix("unwrapped") + "factor" in self.sites

    def _build_support(self, name: str) -> Support:
        site = self.sites[name]
        assert site.support is not None
        if self._is_unwrapped_angle(name):
            return interval(-np.pi, np.pi, *site.shape)
        if not site.has_variable_support:
            return site.support
        parents, names = self.trace.select(self.constraints[name]).parameters, list(self.shapes)
        if later_parents := [parent for parent in parents if names.index(parent) > names.index(name)]:
            raise SiteError(
                f"inside scan, the support of {name!r} depends on {later_parents[0]!r}, which is sampled "
                "after it in each step; sample an unconstrained increment and transform it"
            )
        depends = Partial(DependentSupport(self.program, name, is_recursive=name in parents))
        return dataclasses.replace(site.support, constraint=None, depends=depends)

    def _check_values(self) -> None:
        """Raise for an observed value outside its support, and for NaN that no mask removes."""
        for name, outputs in self.observed.items():
            computation = self.trace.select((outputs, self.constraints[name]))
            distribution = self.sites[name].distribution
            if not computation.parameters and distribution is not distributions.IntervalCensoredDistribution:
                compute_term = functools.partial(lambda name: self._test_terms[name], name)
                site, support = computation.evaluate(self.data)
                check_observed_values(name, distribution.__name__, site, support, compute_term)
        if not any(map(_has_nan, self.trace.select(self.terms).constants)):
            return
        for name, term in self._test_terms.items():
            # NumPyro's validation turns the density of a NaN value into -inf.
            is_invalid = np.isnan(term) or (np.isinf(term) and not self.sites[name].is_masked)
            if is_invalid and any(map(_has_nan, self.trace.select(self.terms[name]).constants)):
                arrays = collect_arrays(self.program.fixed)
                sources = " or ".join(path for path, array in arrays.items() if _has_nan(array)) or "an array"
                raise SiteError(
                    f"{sources} has NaN, which propagates to the log density of {name!r}; drop, impute or "
                    "mask the missing values"
                )

    def _assign_roles(self, improper: set[str], is_eager: bool) -> SiteRoles:
        flat = [name for name in self.supports if self.sites[name].is_flat and name not in improper]
        masked = [name for name in self.supports if self.sites[name].is_masked and name not in improper]
        prior_factors = {
            name.removesuffix("unwrapped") + "factor" for name in flat if self._is_unwrapped_angle(name)
        }
        imputed = set()
        for name, outputs in self.observed.items() if flat and is_eager else ():
            embedded = self._find_embedded_sites(outputs.values, flat)
            if sum(np.prod(self.shapes[latent_name]) for latent_name in embedded) == np.prod(
                self.sites[name].shape
            ):
                prior_factors.add(name)  # As in `sample("c_prior", Normal(), obs=c)` for a flat `c`.
            else:
                imputed |= {
                    x for x in embedded if self.sites[x].distribution is not distributions.ImproperUniform
                }
        if factors := [name for name, site in self.sites.items() if site.is_factor]:
            values = [outputs.values for name, outputs in self.observed.items() if name not in prior_factors]
            arrays = self.trace.select(values).get_arrays(self.data) or [np.empty(0)] * len(values)
            prior_factors |= {
                name
                for name in factors
                if is_prior_factor(self.trace.select(self.terms[name]), self.data, arrays, self.shapes, flat)
            }
        padded = set(filter(self._is_obs_mask_site, masked))
        if (other_masked := set(masked) - padded) and is_eager and self._ignores_masked_entries(other_masked):
            padded |= other_masked
        return SiteRoles(self.omitted, frozenset(prior_factors), frozenset(padded), frozenset(imputed))

    def _find_embedded_sites(self, values: int, candidates: list[str]) -> list[str]:
        """Return the `candidates` each of whose entries occurs exactly once in an observed value."""
        computation = self.trace.select(values)
        if not (parents := [name for name in candidates if name in computation.parameters]):
            return []
        observed = computation.evaluate(self.data, self._test_params)
        entries = {name: np.asarray(self._test_params[name]) for name in parents}
        return [
            name
            for name, x in entries.items()
            if np.isin(x, observed).all() and np.isin(observed, x).sum() == x.size
        ]

    def _ignores_masked_entries(self, names: set[str]) -> bool:
        """Whether no site's log density changes with the masked entries of the latent sites `names`."""

        def perturb_masked_entries(params: Params, data: Data) -> Params:
            sites, perturbed = self.program.run(params, data), make_test_params(self.supports, data, 1.7)
            masks = {name: read_observed_site(sites[name]).mask for name in names}
            return params | {
                name: jnp.where(mask, params[name], perturbed[name]) for name, mask in masks.items()
            }

        terms = self.trace.select({name: self.terms[name] for name in self._test_terms})
        perturbed = terms.evaluate(self.data, jax.jit(perturb_masked_entries)(self._test_params, self.data))
        return all(
            np.isclose(perturbed[name], term, rtol=1e-12, atol=0) for name, term in self._test_terms.items()
        )

    def _build_sampler(self) -> PriorSampler | None:
        sampler = PriorSampler(self.program, tuple(self.supports))
        try:
            jax.eval_shape(lambda data: sampler(jax.random.key(0), data), self.data)
        except NotImplementedError:
            return None
        return sampler

    def _build_reader(self, roles: SiteRoles) -> ObservationReader | None:
        """Return the reader of the observations, or None if a factor, scale or parameter enters them."""
        names = [
            name for name, site in self.sites.items() if site.is_observed and name not in roles.prior_factors
        ]
        if any(self.sites[name].is_factor or self.sites[name].is_scaled for name in names):
            return None
        computation = self.trace.select([self.observed[name] for name in names])
        if computation.parameters:
            return None
        shapes = {name: self.shapes[name] for name in self.supports}
        return ObservationReader(self.program, shapes, names, {get_data_signature(self.data): computation})


def _has_nan(array: Argument) -> bool:
    if isinstance(array, jax.Array) and not jnp.issubdtype(array.dtype, jnp.floating):
        return False
    values = read_column(array)
    return values.dtype.kind == "f" and bool(np.isnan(values).any())
