"""The effect on the fit of adding or removing each candidate, from a new QR factorisation of the model.

It costs O(n k p) per model, against O(k p) for an update of the cross-products, but does not square the
condition number.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular


class Design(NamedTuple):
    """The regression as vectors.

    Attributes:
        columns: One row for each column of the basis, and a last row of zeros whose index is the padding.
        owners: The candidate of each row of `columns`.
        tolerances: The rounding error of each row of `columns`.
    """

    columns: Array
    response: Array
    owners: Array
    tolerances: Array


class QRState(NamedTuple):
    """One model and its neighbours.

    Attributes:
        active_columns: The indices of the model's columns, padded.
        coefficients: The least-squares coefficient of each of those.
        change: For each candidate, the decrease of `unexplained` if it is added or removed.
        is_collinear: For each candidate, whether the model's columns explain it to within rounding.
    """

    included: Array
    active_columns: Array
    coefficients: Array
    unexplained: Array
    change: Array
    is_collinear: Array


def factorize_model(design: Design, members: Array, included: Array, capacity: int) -> QRState:
    """Return the state for `included`; `members` has column indices, in shape ``(width, candidate)``."""
    padding = len(design.columns) - 1
    active_columns = jnp.flatnonzero(
        jnp.append(included, False)[design.owners], size=capacity, fill_value=padding
    )
    is_used = active_columns < padding
    basis, triangle = jnp.linalg.qr(design.columns[active_columns].T)
    basis *= is_used
    inverse = solve_triangular(triangle + jnp.diag(~is_used), jnp.eye(capacity))
    fit, projections = design.response @ basis, design.columns @ basis
    residual = design.response - basis @ fit

    # Adding a column spans its residual, and removing one loses the direction of its dual vector.
    directions = (design.columns - projections @ basis.T).at[active_columns].set(inverse @ basis.T)[members]
    # The contribution to each residual of the rounding error of each column in the model and in its group.
    inherited = (projections @ inverse.T * design.tolerances[active_columns])[members]
    errors = jnp.concatenate(
        [inherited, design.tolerances[members, None] * jnp.eye(len(members))[:, None]], -1
    )
    change, is_collinear = jnp.zeros(len(included)), jnp.zeros_like(included)
    for is_member in members < padding:
        direction, squared_norm = directions[0], jnp.sum(directions[0] ** 2, -1)
        is_collinear |= is_member & (squared_norm <= jnp.sum(errors[0] ** 2, -1))
        squared_norm = jnp.where(squared_norm > 0, squared_norm, 1)
        change += (
            jnp.where(included, -((direction @ design.response) ** 2), (direction @ residual) ** 2)
            / squared_norm
        )
        coefficients = (jnp.sum(directions[1:] * direction, -1) / squared_norm)[..., None]
        directions, errors = directions[1:] - coefficients * direction, errors[1:] - coefficients * errors[0]
    return QRState(included, active_columns, inverse @ fit, residual @ residual, change, is_collinear)
