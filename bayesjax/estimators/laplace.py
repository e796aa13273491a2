"""The Laplace approximation to the evidence."""

import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status, get_first_failure
from bayesjax.estimators.evidence_builder import attach_model
from bayesjax.numerics.control import get_array_module
from bayesjax.variational.fits import find_exact_modes


@entry_point
def laplace_approximation(key: Array, model: Model) -> Evidence:
    """Approximate ``Z`` by ``p(y, mode) (2 pi)^(d/2) det(-Hessian)^(-1/2)``, summed over the modes found.

    Its error is unknown, so the status is APPROXIMATION and the estimate is in `raw_log_z`.

    Reference: Tierney and Kadane (1986), Accurate approximations for posterior moments and marginal
    densities, JASA 81.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> round(float(bj.laplace_approximation(jax.random.key(0), model).raw_log_z), 4)
        1.8379
    """
    xp, prior_scan = get_array_module(), check_model(key, model)
    modes = find_exact_modes(key, model)
    peak = xp.maximum(modes.log_mass[0], -1e30)
    with np.errstate(divide="ignore"):
        log_z = peak + xp.log(xp.sum(xp.exp(modes.log_mass - peak)))
    status = get_first_failure(
        (prior_scan.improper.any(), Status.INVALID_INPUT),
        (modes.status != int(Status.OK), modes.status),
        (True, Status.APPROXIMATION),
    )
    return attach_model(
        Evidence.of(log_z, np.nan, status, "laplace"), model, modes.position, modes.log_mass, key=key
    )
