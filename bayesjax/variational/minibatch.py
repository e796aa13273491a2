"""A large data set's density from a few rows at a time, for fits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from bayesjax.core.density import Density
from bayesjax.core.inputs import check_count
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.rows import Rows, is_sum_over_rows
from bayesjax.numerics import variates
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.damped_newton import NewtonStep, ascend
from bayesjax.numerics.pytree import frozen, static

_PILOT_ROWS_PER_COORDINATE = 256
_MAX_PASS_COUNT = 21
_MAX_NEWTON_DECREMENT = 0.1


@frozen
class Tilted(Density):
    """A model's density times ``exp(gradient @ point)``."""

    model: Model
    gradient: Array

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def footprint(self) -> int:
        return self.model.footprint

    def log_density(self, point: Array) -> Array:
        return self.model.log_density(point) + self.gradient @ point


@frozen
class Minibatches:
    """Unbiased estimates of a model's density. Each has the true gradient at `anchor`, as a control variate.

    Reference: Johnson and Zhang (2013), Accelerating stochastic gradient descent using predictive variance
    reduction.
    """

    model: Model
    rows: Rows
    size: int = static()
    anchor: Array | None = None
    score: Array | None = None

    @staticmethod
    def from_model(model: Model, prior_scan: PriorScan, size: int) -> Minibatches:
        """Check `size` and the model. The rows are the leading axis of the longest arrays in the data."""
        lengths = [len(leaf) if np.ndim(leaf) else 0 for leaf in jax.tree.leaves(model.data)]
        size, row_count = check_count(size, "minibatch"), max(lengths, default=0)
        if size > row_count:
            raise ValueError(f"minibatch is {size}, but the longest array in the data has {row_count} rows")
        is_row = tuple(length == row_count for length in lengths)
        if not is_tracing() and not is_sum_over_rows(model, is_row, prior_scan.get_test_points()):
            raise ValueError(
                "minibatch needs a log likelihood that sums over the leading axis of the data's longest "
                "arrays, and a prior that does not use them"
            )
        return Minibatches(model, Rows(model.log_likelihood, is_row), size)

    def subsample(self, key: Array, size: int) -> Model:
        """Return the model on `size` random rows, with the likelihood scaled to the full row count."""
        row_count = self.rows.count(self.model.data)
        row_indices = ((np.arange(size) + variates.uniform(key, size)) * (row_count / size)).astype(int)
        return dataclasses.replace(
            self.model,
            log_likelihood=Partial(Rows.scaled, self.rows, jnp.asarray(row_count / size, float)),
            data=self.rows.take(self.model.data, jnp.minimum(row_indices, row_count - 1)),
        )

    @jax.jit
    def sample_pilot_model(self, key: Array) -> Model:
        """Return the model on a subsample that is large enough to estimate the curvature."""
        requested_size = max(self.size, _PILOT_ROWS_PER_COORDINATE * self.model.dim)
        return self.subsample(key, min(requested_size, self.rows.count(self.model.data)))

    def sample_density(self, key: Array) -> Tilted:
        """Return the density on one minibatch."""
        model = self.subsample(variates.fold_in(key, 1), self.size)
        if self.anchor is None or self.score is None:
            return Tilted(model, jnp.zeros(model.dim))
        return Tilted(model, self.score - jax.grad(model.log_density)(self.anchor))

    @jax.jit
    def anchor_at_mode(self, modes: Modes) -> tuple["Minibatches", Modes]:  # noqa: UP037
        """Move the pilot's best mode to that of all rows, by Newton steps with the pilot's curvature."""
        start, root = modes.position[0], modes.scale[0]

        def compute_step(offset: Array) -> NewtonStep:
            value, gradient = jax.value_and_grad(self.model.log_density)(start + root @ offset)
            step = gradient @ root
            return NewtonStep(value, step, step @ step)

        ascent = ascend(
            compute_step,
            jnp.zeros_like(start),
            tolerance=_MAX_NEWTON_DECREMENT,
            max_iterations=_MAX_PASS_COUNT,
        )
        anchor = start + root @ ascent.point
        score = solve_triangular(root.T, ascent.newton_step.step)
        modes = modes._replace(position=jnp.asarray(modes.position).at[0].set(anchor))
        return dataclasses.replace(self, anchor=anchor, score=score), modes
