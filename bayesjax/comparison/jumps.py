"""The result of a sampler that moves between models."""

import dataclasses
import functools
from collections.abc import Hashable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from bayesjax.comparison.table import Estimate
from bayesjax.core.display import Displayed, Table, collect_advice, format_probability
from bayesjax.core.draws import Draws
from bayesjax.core.extras import ExternalObject, import_optional
from bayesjax.core.labels import Labels
from bayesjax.core.status import Status, is_reliable
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean, Integer, NumericArray, PyTree, Real


@frozen
class Jumps(Displayed):
    """Model probabilities, and draws within each model. The probabilities are NaN if not `reliable`.

    Attributes:
        names: The models.
        log_prior: The log of each model's prior probability.
        raw_log_evidence: Each model's log evidence up to a shared constant, even if it is not reliable.
        covariance: The Monte Carlo covariance of `raw_log_evidence`, from the variation between chains.
        switches: The number of model changes after warm-up.
        index: The index in `names` of the model of each retained draw, of shape ``(chain, draw)``.
        states: The padded draws, with the same leading axes.
        unpad: Maps an index in `names`, and the padded draws, to that model's parameters.
        status: A `Status`.
        labels: Each model's labels for its draws, if it has any.

    Examples:
        >>> events = np.r_[np.linspace(0.1, 5, 8), np.linspace(5, 9.9, 80)]
        >>> result = bj.change_points.poisson(jax.random.key(0), events, (0, 10), tol=0.02)
        >>> bool(result.log_bayes_factor(1, 2).value > 0), result.draws[1]["rates"].shape[2:]
        (True, (2,))
    """

    names: tuple[Hashable, ...] = static()
    log_prior: NumericArray
    raw_log_evidence: NumericArray
    covariance: NumericArray
    switches: Integer
    index: NumericArray
    states: PyTree
    unpad: Partial
    status: Integer
    labels: tuple[Labels, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})

    @property
    def reliable(self) -> Boolean:
        """Whether the chains mixed."""
        return is_reliable(self.status)

    @property
    def raw_probability(self) -> dict[Hashable, Real]:
        """`probability`, even if it is not reliable."""
        return self._index_by_name(self._probabilities)

    @property
    def probability(self) -> dict[Hashable, Real]:
        """The posterior probability of each model."""
        xp = self._array_module
        return self._index_by_name(
            xp.where(xp.asarray(self.reliable)[..., None], self._probabilities, np.nan)
        )

    @property
    def stderr(self) -> dict[Hashable, Real]:
        """The standard error of each probability."""
        probabilities, xp = self._probabilities, self._array_module
        jacobian = probabilities[..., None] * (np.eye(len(self.names)) - probabilities[..., None, :])
        return self._index_by_name(xp.sqrt(xp.maximum(xp.sum(jacobian @ self.covariance * jacobian, -1), 0)))

    def log_bayes_factor(self, first: Hashable, second: Hashable) -> Estimate:
        """``log Z_first - log Z_second``, with its error; NaN if the chains never visited one of the two."""
        if unknown := [name for name in (first, second) if name not in self.names]:
            raise ValueError(f"{unknown} are not among the models {list(self.names)}")
        a, b, xp = self.names.index(first), self.names.index(second), self._array_module
        log_z = xp.where(xp.isfinite(self.raw_log_evidence), self.raw_log_evidence, np.nan)
        value = xp.where(self.reliable, log_z[..., a] - log_z[..., b], np.nan)
        variance = self.covariance[..., a, a] + self.covariance[..., b, b] - 2 * self.covariance[..., a, b]
        return Estimate(value[()], (xp.sqrt(xp.maximum(variance, 0)) + 0 * value)[()])

    @functools.cached_property
    def draws(self) -> dict[Hashable, Draws]:
        """Each visited model's draws, concatenated into one chain."""
        if isinstance(self.index, jax.core.Tracer) or np.ndim(self.index) != 2:
            raise ValueError(
                "draw counts differ between models, so draws requires an unbatched result outside jit"
            )
        draws = {}
        for index in np.unique(self.index).tolist():
            is_in_model = np.asarray(self.index) == index
            # Selecting after unpadding keeps the shapes the same for every run, so nothing compiles again.
            values = {
                name: value[is_in_model][None] for name, value in self.unpad(index, self.states).items()
            }
            draws[self.names[index]] = Draws(
                values, status=self.status, labels=self.labels[index] if self.labels else Labels()
            )
        return draws

    @property
    def _array_module(self) -> ModuleType:
        return jnp if isinstance(self.raw_log_evidence, jax.Array) else np

    @property
    def _probabilities(self) -> NumericArray:
        log_weights = self.log_prior + self.raw_log_evidence
        weights = self._array_module.exp(log_weights - log_weights.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def _index_by_name(self, values: NumericArray) -> dict[Hashable, Real]:
        return {name: values[..., index][()] for index, name in enumerate(self.names)}

    def to_frame(self) -> ExternalObject:
        """A pandas frame, with one row for each model."""
        pandas = import_optional("pandas")
        columns = {
            "prior": np.exp(self.log_prior),
            "probability": list(self.probability.values()),
            "stderr": list(self.stderr.values()),
        }
        index = pandas.Index(self.names, name="model", tupleize_cols=False)
        return pandas.DataFrame(columns, index)

    def to_arviz(self) -> dict[Hashable, ExternalObject]:
        """Each visited model's `Draws.to_arviz`, by name."""
        return {name: draws.to_arviz() for name, draws in self.draws.items()}

    def _table(self) -> Table:
        if np.ndim(self.index) != 2:
            return Table(f"{type(self).__name__} for a batch", ["model"], [[name] for name in self.names])
        errors, raw_probability = self.stderr, self.raw_probability
        rows = [
            (name, format_probability(probability, errors[name]))
            for name, probability in self.probability.items()
            if len(self.names) <= 12 or raw_probability[name] >= 5e-4
        ]
        title = f"{type(self).__name__}: {Status(int(self.status)).name}, {int(self.switches)} switches"
        return Table(title, ["model", "probability"], rows, collect_advice(self.status))
