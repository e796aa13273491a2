"""The observed values of a NumPyro program."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping

import jax
import numpy as np
from numpyro import distributions
from numpyro.distributions.constraints import Constraint

from bayesjax.core.model import Params
from bayesjax.core.observations import Observations
from bayesjax.interop.computations import Computation, OutputTrace
from bayesjax.interop.numpyro_arguments import Data, collect_arrays
from bayesjax.interop.numpyro_program import Mask, Program, Site, append_axes, unwrap_distribution
from bayesjax.interop.sites import ObservedSite, check_support, summarize_sites
from bayesjax.numerics.precision import full_precision

_MAX_CACHED_SHAPES = 8


def read_observed_site(site: Site) -> ObservedSite:
    """Return the values of an observed site, their mask, and which of them have a probability mass."""
    base, mask = unwrap_distribution(site["fn"])
    values = site["value"]
    is_discrete: Mask | None = base.is_discrete
    if isinstance(base, distributions.LeftCensoredDistribution | distributions.RightCensoredDistribution):
        is_discrete = is_discrete or base.censored != 0
    elif isinstance(base, distributions.discrete.ZeroInflatedProbs):
        is_discrete = is_discrete or values == 0
    elif not is_discrete and _may_have_atoms(base):
        is_discrete = None
    return ObservedSite(values, is_discrete, append_axes(mask, base.event_dim))


def _may_have_atoms(distribution: distributions.Distribution) -> bool:
    """Whether a distribution that declares a continuous support may still be a probability mass."""
    return (
        not type(distribution).__module__.startswith("numpyro.")
        or isinstance(distribution, distributions.Delta | distributions.IntervalCensoredDistribution)
        or getattr(distribution, "base_dist", distribution).is_discrete
    )


def check_observed_values(
    name: str,
    distribution: str,
    site: ObservedSite,
    support: Constraint,
    compute_term: Callable[[], np.ndarray],
) -> None:
    """Raise if an unmasked value is outside `support`. `compute_term` gives the site's log density."""
    values, mask = np.asarray(site.values), np.asarray(site.mask)
    batch_mask = mask.reshape(mask.shape[: max(mask.ndim - support.event_dim, 0)])
    is_invalid = ~np.asarray(support.check(values)) & batch_mask
    if is_invalid.any() and not support.is_discrete and not support.event_dim:
        # The density may be finite at an open bound, as an exponential's is at 0.
        step = np.abs(np.spacing(values)) + np.finfo(np.float32).tiny
        is_at_bound = np.asarray(support.check(values + step) | support.check(values - step))
        if is_at_bound[is_invalid].all() and np.isfinite(compute_term()):
            return
    check_support(name, np.broadcast_arrays(values, mask)[0], is_invalid, distribution)


@dataclasses.dataclass(eq=False)
class ObservationReader:
    """``data -> Observations`` for the observed sites `names` of a program.

    Attributes:
        computations: The computation of the `ObservedSite`s, by the shapes and dtypes of the data.
    """

    program: Program
    shapes: Mapping[str, tuple[int, ...]]
    names: list[str]
    computations: dict[Hashable, Computation]

    def __call__(self, data: Data) -> Observations | None:
        with jax.core.eval_context(), full_precision(float64=True):
            if (signature := get_data_signature(data)) not in self.computations:
                if len(self.computations) == _MAX_CACHED_SHAPES:
                    self.computations.clear()
                trace = OutputTrace(self._read_sites, self.shapes, data)
                self.computations[signature] = trace.select(trace.outputs)
            sites = self.computations[signature].evaluate(data)
        return summarize_sites(sites, [*collect_arrays(self.program.fixed | data).values()])

    def __reduce__(self) -> tuple[object, ...]:
        return ObservationReader, (self.program, self.shapes, self.names, {})

    def _read_sites(self, params: Params, data: Data) -> list[ObservedSite]:
        sites = self.program.run(params, data)
        return [read_observed_site(sites[name]) for name in self.names]


def get_data_signature(data: Data) -> Hashable:
    """Return a hashable description of the structure, shapes and dtypes of `data`."""
    leaves, structure = jax.tree.flatten(data)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
