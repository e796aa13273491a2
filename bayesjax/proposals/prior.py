"""A model's prior as a proposal."""

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.prior_extrapolation import redraw_clipped_coordinates
from bayesjax.core.prior_mass import needs_normalization
from bayesjax.core.prior_scan import compute_prior_mass, sample_free_prior
from bayesjax.core.proposal import Proposal
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Real


@frozen
class Prior(Proposal):
    """The prior of a model that has `sample_prior`. The noise seeds that sampler, so draws are not Sobol.

    Attributes:
        model: The model.
        log_mass: The log mass of `log_prior`. By default 0, or its estimate if `normalize_prior` is set.

    Examples:
        >>> import numpyro.distributions as dist
        >>> model = bj.Model.from_priors({"mean": dist.Normal()}, lambda params, data: 0.0)
        >>> round(float(bj.variational.Prior(model).log_prob(np.zeros(1))), 4)
        -0.9189
    """

    model: Model
    log_mass: Real | None = None

    def __post_init__(self) -> None:
        if self.log_mass is None:
            log_mass = (
                compute_prior_mass(self.model).log_mass.value if needs_normalization(self.model) else 0.0
            )
            object.__setattr__(self, "log_mass", float(log_mass))

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def noise_dim(self) -> int:
        return 2

    def transform(self, noise: Array) -> tuple[Array, Array]:
        words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(noise).astype(jnp.float32), jnp.uint32)
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        point = sample_free_prior(key, self.model, 1)[0]
        # A vague prior's draw can underflow to a bound, where the unconstrained point is infinite.
        point = jnp.nan_to_num(point, nan=jnp.nan, posinf=700.0, neginf=-700.0)
        point = redraw_clipped_coordinates(jax.random.fold_in(key, 1), self.model, point)
        return point, self.log_prob(point)

    def log_prob(self, point: Array) -> Array:
        return self.model.free_log_prior(point) - jnp.asarray(self.log_mass)
