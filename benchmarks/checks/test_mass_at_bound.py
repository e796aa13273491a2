import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from scipy.special import betaln

import bayesjax as bj

KEY = jax.random.key(0)


def compute_binomial_likelihood(params, success_count):
    return dist.Binomial(10, params["p"]).log_prob(success_count)


@pytest.mark.parametrize("concentration", [0.1, 0.01, 0.002])
@pytest.mark.parametrize("success_count", [0, 10])
def test_evidence_counts_beta_mass_at_either_bound(concentration, success_count, assert_right):
    priors = {"p": dist.Beta(concentration, concentration)}
    result = bj.evidence(KEY, bj.Model.from_priors(priors, compute_binomial_likelihood, success_count))
    assert_right(result, betaln(concentration + 10, concentration) - betaln(concentration, concentration))


def test_evidence_counts_mass_at_a_nonzero_bound_without_a_sampler(assert_right):
    def log_prior(params, data):
        return -0.98 * (jnp.log(params["x"] - 5) + jnp.log(6 - params["x"])) - betaln(0.02, 0.02)

    model = bj.Model({"x": bj.interval(5, 6)}, log_prior, lambda params, data: 10 * jnp.log(6 - params["x"]))
    assert_right(bj.evidence(KEY, model), betaln(0.02, 10.02) - betaln(0.02, 0.02))
