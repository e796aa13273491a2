"""The method for a model that declares a conjugate form."""

import dataclasses

import jax
import numpy as np

from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.method import Method
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.numerics.control import copy_to_host, is_tracing
from bayesjax.sun.conjugate_gaussian import check_residual, solve_gaussian
from bayesjax.sun.conjugate_latent import build_posterior, solve_latent

_NOT_APPLICABLE = MethodResult(np.nan, np.nan, Status.NOT_APPLICABLE)
_unconstrain_points = jax.jit(jax.vmap(Model.unconstrain, (None, 0)))


@dataclasses.dataclass(frozen=True)
class ConjugateEvidence(Method):
    """Solves the `ConjugateRegression` that a model describes, with no call of the model's likelihood.

    The families are "gaussian", "probit", "multinomial_probit", and "tobit" with a known sigma.
    """

    name = "conjugate"
    runs_until_tolerance = True
    requires_prior_scan = False

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.conjugacy is not None

    def run(self, state: PlanState) -> MethodResult:
        model, conjugacy = state.model, state.structure.conjugacy
        assert conjugacy is not None
        if state.prior_scan is None and not model.prior_is_normalized:
            check_model(state.key, model)
        if (regression := conjugacy.describe(copy_to_host(model.data))) is None:
            return _NOT_APPLICABLE
        try:
            with np.errstate(all="ignore"):
                if conjugacy.family == "gaussian":
                    result, params = solve_gaussian(state.key, regression, state.draw_count)
                else:
                    posterior = build_posterior(conjugacy.family, regression)
                    tol = state.criteria.tol
                    result, params = solve_latent(state.key, regression, posterior, tol, state.draw_count)
        except ValueError:
            # The data of `with_data` is invalid or too large. A host callback must not raise.
            return _NOT_APPLICABLE
        # ROUNDING is final, so no host callback repeats a run that gave it.
        if not is_tracing() and conjugacy.family == "gaussian" and result.status == Status.ROUNDING:
            check_residual(regression)
        return result._replace(
            points=_unconstrain_points(model, {name: params[name] for name in model.params})
        )
