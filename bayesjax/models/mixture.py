"""Normal mixtures with an unknown number of components."""

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
lazy from numpyro.distributions import Categorical, Distribution, MixtureSameFamily, Normal

from bayesjax.comparison.averaging import make_generator
from bayesjax.comparison.prediction import Predictive, predictive
from bayesjax.core.boundary import entry_point
from bayesjax.core.inputs import check_count, check_positive
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.models import mixture_kernel as kernel
from bayesjax.models import sizes
from bayesjax.models.arguments import read_finite_array, read_gamma_prior
from bayesjax.models.chain_convergence import Iteration, check_settings, run_to_convergence
from bayesjax.numerics.pytree import frozen

__all__ = ["Mixture", "gaussian"]


_MAX_COMPONENTS = 200


@frozen
class Mixture(sizes.SizePosterior):
    """The posterior of a mixture. ``draws[k]`` holds "weights", "means" (increasing) and "sds".

    Examples:
        >>> y = np.r_[np.linspace(-1, 1, 3), np.linspace(19, 21, 3)]
        >>> result = bj.mixture.gaussian(jax.random.key(0), y, max_components=4, tol=0.02)
        >>> predictive = result.predict(jax.random.key(1))
        >>> bool(predictive.log_density(0.0) > predictive.log_density(10.0) + 2)
        True
    """

    def predict(self, key: Array, num_draws: int = 4000) -> Predictive:
        """The distribution of one new observation, averaged over k; `log_density` is the density estimate."""
        return predictive(key, self, _build_outcome_distribution, num_draws=num_draws)


@entry_point
def gaussian(
    key: Array,
    y: UserInput,
    *,
    max_components: int = 30,
    k_prior: UserInput = None,
    centre: float | None = None,
    spread: float | None = None,
    concentration: float = 1.0,
    precision_shape: float = 2.0,
    rate_prior: tuple[float, float] | None = None,
    tol: float = 0.0025,
    budget: float = 40.0,
) -> Mixture:
    """The posterior of k and the components when ``y_i ~ sum over j <= k of w_j N(mu_j, 1 / lambda_j)``.

    The prior is ``w ~ Dirichlet(concentration)``, ``mu_j ~ N(centre, spread^2)``,
    ``lambda_j ~ Gamma(precision_shape, rate b)`` and ``b ~ Gamma(*rate_prior)``. Components may be empty.

    Args:
        key: A PRNG key.
        y: The observations, a vector.
        max_components: The largest k, at most 200.
        k_prior: Positive weights for k = 1, ..., max_components; None is uniform.
        centre: None is the midpoint of the data's range.
        spread: None is the length R of the data's range.
        concentration: Of the weights' symmetric Dirichlet prior.
        precision_shape: The shape of the precisions' prior.
        rate_prior: A shape and a rate; None is ``(0.2, 10 / spread^2)``.
        tol: Run until each probability of k has a standard error below this.
        budget: The limit on work, in approximate seconds of one core.

    Reference: Richardson and Green (1997), On Bayesian analysis of mixtures with an unknown number of
    components, JRSS B 59. The defaults are theirs.

    Examples:
        >>> y = np.r_[np.linspace(-1, 1, 3), np.linspace(19, 21, 3)]
        >>> bj.decide(bj.mixture.gaussian(jax.random.key(0), y, max_components=4, tol=0.02)).choice
        2
    """
    criteria = check_settings(key, tol, budget)
    y = read_finite_array(y, "y", 1)
    if check_count(max_components, "max_components") > _MAX_COMPONENTS:
        raise ValueError(f"max_components must be at most {_MAX_COMPONENTS}; got {max_components}")
    if (centre is None or spread is None) and len(np.unique(y)) < 2:
        raise ValueError("y needs two distinct values to set the prior's scale; or give centre and spread")
    centre = (y.min() + y.max()) / 2 if centre is None else read_finite_array(centre, "centre", 0)
    spread = float(np.ptp(y) if spread is None else check_positive(spread, "spread"))
    rate_shape, rate_rate = read_gamma_prior(
        (0.2, 10 / spread**2) if rate_prior is None else rate_prior, "rate_prior"
    )
    log_prior = sizes.compute_log_prior(k_prior, np.zeros(int(max_components)), 1)
    concentration = check_positive(concentration, "concentration")
    problem = kernel.Problem(
        (y - centre) / spread,
        concentration,
        check_positive(precision_shape, "precision_shape"),
        rate_shape,
        rate_rate * spread**2,
        log_prior,
        kernel.compute_k_given_occupied(log_prior, concentration, len(y)),
    )

    def run_iteration(key: Array, state: kernel.State) -> tuple[kernel.State, Iteration[kernel.Record]]:
        state, histogram, record = jax.device_get(kernel.run_sweeps(key, problem, state))
        if record.has_collapsed.any():
            raise ValueError(
                "a component collapsed onto repeated values of y, where the posterior is improper. If y was "
                "rounded, add uniform noise as wide as the rounding"
            )
        return state, Iteration(histogram @ problem.k_given_occupied, histogram.sum(1), record)

    def estimate_seconds(state: kernel.State) -> float:
        sweep_nanoseconds = (
            2000 + 200 * len(log_prior) + len(y) * (20 + 3 * int(state.is_active.sum(1).max()))
        )
        return kernel.CHAIN_COUNT * kernel.SWEEPS_PER_ITERATION * sweep_nanoseconds / 1e9

    initial = kernel.sample_initial_states(make_generator(key), problem)
    estimate = run_to_convergence(key, run_iteration, estimate_seconds, initial, criteria)

    draws = jax.tree.map(
        lambda *leaves: sizes.thin_draws(np.concatenate(leaves, axis=1)).copy(),
        *(iteration.record.draws for iteration in estimate.iterations),
    )
    k = draws.is_active.sum(-1)
    order = np.argsort(np.where(draws.is_active, draws.means, np.inf), -1)[..., : k.max()]
    padded = {
        "weights": draws.weights,
        "means": centre + spread * draws.means,
        "sds": spread / np.sqrt(np.where(draws.is_active, draws.precisions, 1)),
    }
    states = {name: np.take_along_axis(value, order, -1) for name, value in padded.items()}
    fields = sizes.build_jumps_fields(estimate, log_prior, 1, k)
    return Mixture(**fields, states={**states, "k": k}, unpad=Partial(_unpad_draws))


def _unpad_draws(model_index: int, states: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: states[name][..., : model_index + 1] for name in ("weights", "means", "sds")}


def _build_outcome_distribution(params: dict[str, Array]) -> Distribution:
    return MixtureSameFamily(Categorical(params["weights"]), Normal(params["means"], params["sds"]))
