"""Plain Monte Carlo over the prior."""

import jax
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.engine.adaptive_sampling import SamplingSettings, choose_iteration_size, sample_to_tolerance
from bayesjax.engine.stopping import make_criteria
from bayesjax.estimators.evidence_builder import build_evidence
from bayesjax.proposals.prior import Prior


@entry_point
def prior_monte_carlo(
    key: Array, model: Model, *, tol: float = 0.01, max_evaluations: float = 2**22
) -> Evidence:
    """Estimate the evidence as the mean likelihood of prior draws: ``Z = E_prior[p(y | theta)]``.

    It needs `sample_prior` but no gradient, and works only where the posterior is not much narrower than the
    prior. Otherwise the status is POOR_OVERLAP.

    Reference: Kass and Raftery (1995), Bayes factors, JASA 90, section 4.2.

    Examples:
        >>> import numpyro.distributions as dist
        >>> heads = lambda params, k: dist.Binomial(10, params["p"]).log_prob(k)
        >>> model = bj.Model.from_priors({"p": dist.Uniform()}, heads, 7)
        >>> round(float(np.exp(-bj.prior_monte_carlo(jax.random.key(0), model).log_z)))
        11
    """
    prior_scan = check_model(key, model)
    if model.improper:
        raise ValueError(f"model has improper priors on {list(model.improper)}, which cannot be sampled")
    fixed, criteria = jax.lax.stop_gradient(model), make_criteria(model, tol, max_evaluations)
    size = choose_iteration_size(model)
    result = sample_to_tolerance(key, fixed, Prior(fixed, log_mass=0.0), criteria, size, SamplingSettings())
    return build_evidence(
        key, model, result, "prior_monte_carlo", prior_scan.improper.any(), tol=criteria.tol
    )
