"""The conjugate distributions of the ready-made samplers, faster to import and compile than NumPyro's."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, xlogy

from bayesjax.numerics import variates
from bayesjax.numerics.normal import log_pdf
from bayesjax.numerics.types import NumericArray, Real


class Normal(NamedTuple):
    """Independent normal variables."""

    mean: Real
    sd: Real

    def sample(self, key: Array) -> Array:
        return variates.normal(key, *jnp.shape(self.mean)) * self.sd + self.mean

    def log_prob(self, value: NumericArray) -> Array:
        return log_pdf((jnp.asarray(value) - self.mean) / self.sd) - jnp.log(self.sd)


class InverseGamma(NamedTuple):
    """Independent variables of density ``scale^shape x^(-shape - 1) exp(-scale / x) / Gamma(shape)``."""

    shape: Real
    scale: Real

    def sample(self, key: Array) -> Array:
        return jnp.divide(self.scale, variates.gamma(key, jnp.asarray(self.shape)))

    def log_prob(self, value: Array) -> Array:
        return (
            self.shape * jnp.log(self.scale)
            - (self.shape + 1) * jnp.log(value)
            - self.scale / value
            - gammaln(self.shape)
        )


class Dirichlet(NamedTuple):
    """Weights that sum to one."""

    concentration: NumericArray

    def sample(self, key: Array) -> Array:
        draws = variates.gamma(key, jnp.asarray(self.concentration))
        return draws / draws.sum()

    def log_prob(self, value: Array) -> Array:
        terms = xlogy(self.concentration - 1, value) - gammaln(self.concentration)
        return terms.sum() + gammaln(self.concentration.sum())
