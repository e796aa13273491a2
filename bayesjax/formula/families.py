"""The distribution of a regression's response, given one draw of its parameters."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from bayesjax.core.model import Params
from bayesjax.formula.types import RegressionData
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.normal import log_ndtr, log_pdf
from bayesjax.numerics.types import NumericArray
from bayesjax.sun.orthant import shared_log_cdf

LIMIT_NAMES = ("lower", "upper", "rounded_lower", "rounded_upper")


def restore_limits[Values: NumericArray](y: Values, data: RegressionData) -> Values:
    """Replace each "rounded_lower" or "rounded_upper" in `y` by the limit that it stands for."""
    for name in "lower", "upper":
        if f"rounded_{name}" in data:
            y = get_array_module().where(y == data[f"rounded_{name}"], data[name], y)
    return y


class Family(abc.ABC):
    """Built from parameters and the arrays of some rows, it has a NumPyro distribution's methods."""

    unit: ClassVar[float] = 1.0
    """The scale of the linear predictor for default priors, unless the response's sd gives it."""
    has_sigma: ClassVar[bool] = False

    def __init__(self, params: Params, data: RegressionData) -> None:
        self.eta = data["X"] @ params["beta"].T + data.get("offset", 0)
        self.sigma = params["sigma"] if "sigma" in params else data.get("sigma", 1.0)
        self.data = data

    # Class methods compare equal on each access, so a family's models share compiled code, and they pickle.
    @classmethod
    def bind_rows(cls, data: RegressionData, params: Params) -> Family:
        """The constructor with `data` first, for partial application."""
        return cls(params, data)

    @classmethod
    def compute_log_likelihood(cls, params: Params, data: RegressionData) -> Array:
        """The log density of ``data["y"]``."""
        return cls(params, data).log_prob(data["y"]).sum()

    @property
    @abc.abstractmethod
    def mean(self) -> Array:
        """The mean of each row; for classes, the probability of each."""

    @abc.abstractmethod
    def log_prob(self, y: Array) -> Array:
        """The log density of each row."""

    @abc.abstractmethod
    def sample(self, key: Array) -> Array:
        """One new response for each row."""


class Gaussian(Family):
    """``y = eta + sigma e``."""

    has_sigma = True

    @property
    def mean(self) -> Array:
        return self.eta

    def log_prob(self, y: Array) -> Array:
        return log_pdf((y - self.eta) / self.sigma) - jnp.log(self.sigma)

    def sample(self, key: Array) -> Array:
        return self.eta + self.sigma * jax.random.normal(key, self.eta.shape)


class Tobit(Gaussian):
    """`Gaussian`, clipped to "lower" and "upper", either of which the data may lack.

    "rounded_lower" and "rounded_upper" are the values that stand for those limits in the stored response.
    """

    def _list_limits(self) -> list[tuple[Array, int]]:
        return [(self.data[name], sign) for name, sign in (("lower", 1), ("upper", -1)) if name in self.data]

    @property
    def mean(self) -> Array:
        total = self.eta
        for limit, sign in self._list_limits():
            margin = sign * (limit - self.eta) / self.sigma
            total += sign * self.sigma * (margin * jnp.exp(log_ndtr(margin)) + jnp.exp(log_pdf(margin)))
        return total

    def log_prob(self, y: Array) -> Array:
        y = restore_limits(y, self.data)
        side = sum(sign * (y == limit) for limit, sign in self._list_limits())
        return jnp.where(side == 0, super().log_prob(y), log_ndtr(side * (y - self.eta) / self.sigma))

    def sample(self, key: Array) -> Array:
        return jnp.clip(super().sample(key), self.data.get("lower"), self.data.get("upper"))

    def support(self, y: Array) -> Array:
        """Whether each value is in the support."""
        y = restore_limits(y, self.data)
        return y == jnp.clip(y, self.data.get("lower"), self.data.get("upper"))


class Logit(Family):
    """``P(y = 1) = 1 / (1 + exp(-eta))``."""

    unit = 1.6

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_prob(jnp.ones(())))

    def log_prob(self, y: Array) -> Array:
        return jax.nn.log_sigmoid((2 * y - 1) * self.eta)

    def sample(self, key: Array) -> Array:
        return jax.random.bernoulli(key, self.mean).astype(int)

    def support(self, y: Array) -> Array:
        """Whether each value is in the support."""
        return (y == 0) | (y == 1)


class Probit(Logit):
    """``P(y = 1) = Phi(eta)``."""

    unit = 1.0

    def log_prob(self, y: Array) -> Array:
        return log_ndtr((2 * y - 1) * self.eta)


class Poisson(Family):
    """Counts of mean ``exp(eta)``."""

    @property
    def mean(self) -> Array:
        return jnp.exp(self.eta)

    def log_prob(self, y: Array) -> Array:
        return y * self.eta - self.mean - gammaln(y + 1.0)

    def sample(self, key: Array) -> Array:
        return jax.random.poisson(key, self.mean)

    def support(self, y: Array) -> Array:
        """Whether each value is in the support."""
        return (y >= 0) & (y % 1 == 0)


class MultinomialProbit(Family):
    """The class of largest ``eta + e``, where the first class has ``eta = 0``."""

    @property
    def _utilities(self) -> Array:
        return jnp.pad(self.eta, [(0, 0), (1, 0)])

    @property
    def mean(self) -> Array:
        return jax.nn.softmax(jax.vmap(self.log_prob, out_axes=1)(jnp.arange(self.eta.shape[1] + 1)))

    def log_prob(self, y: Array) -> Array:
        class_count = self.eta.shape[1] + 1

        def compute_row(utilities: Array, label: Array) -> Array:
            ordered = utilities[(label.astype(int) + np.arange(class_count)) % class_count]
            return shared_log_cdf(ordered[0] - ordered[1:])

        return jnp.vectorize(compute_row, signature="(k),()->()")(self._utilities, y)

    def sample(self, key: Array) -> Array:
        return jnp.argmax(self._utilities + jax.random.normal(key, self._utilities.shape), 1)


FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "logit": Logit,
    "probit": Probit,
    "poisson": Poisson,
    "tobit": Tobit,
    "multinomial_probit": MultinomialProbit,
}
