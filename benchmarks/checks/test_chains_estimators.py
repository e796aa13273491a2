"""Further cases for the chain estimators and the comparisons, each of which compiles its own model."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats
from scipy.special import gammaln, logsumexp

import bayesjax as bj
from bayesjax.estimators.nuts import sample_with_nuts
from benchmarks import hard_problems
from tests.comparison.test_hyperparameters import Y, build_model
from tests.comparison.test_reversible_jump import FITS, RATE_MODELS, SHIFT, SPLIT
from tests.estimators import test_chib, test_chib_jeliazkov
from tests.estimators.test_chib import assert_matches, build_unlabelled_mixture
from tests.models.gibbs import test_ready_made
from tests.samplers.test_gibbs import EXACT_BLOCK, METROPOLIS_BLOCK, MODEL

KEY = jax.random.key(0)
LOG_VARIANCES, STEP = np.linspace(-8, 10, 400, retstep=True)


def test_bridge_sampling_from_nuts_matches_closed_form(assert_right):
    model, truth, _ = hard_problems.gaussian_modes([0.5, 0.5], [[3.0, 3.0], [3.0, 3.0]], [1.0, 1.0])
    result = bj.evidence(KEY, model, method="bridge_sampling")
    assert_right(result, truth)
    assert result.diagnostics["evaluations"] > 4 * 1500


def test_nuts_evaluations_match_calls_of_likelihood():
    call_counts = []

    def count_calls(x):
        call_counts.append(x.size // 2)
        return np.zeros(x.shape[:-1], bool)

    def compute_log_likelihood(params, y):
        shape, x = jax.ShapeDtypeStruct((), bool), params["x"]
        zero = jax.pure_callback(count_calls, shape, jax.lax.stop_gradient(x), vmap_method="broadcast_all")
        return -0.5 * jnp.sum((x * (1 + zero) - y) ** 2)

    model = bj.Model.from_priors({"x": dist.Normal().expand([2])}, compute_log_likelihood, np.ones(2))
    jax.block_until_ready(sample_with_nuts(KEY, model, 4, 200, 100))
    call_counts.clear()
    draws, evaluations = sample_with_nuts(KEY, model, 4, 200, 100)
    assert draws.reliable and evaluations == pytest.approx(sum(call_counts), rel=0.05)


def test_chib_matches_quadrature_for_tobit():
    data = bj.datasets.load("tobin")
    X = np.column_stack([np.ones(20), stats.zscore(data["age"], ddof=1), stats.zscore(data["quant"], ddof=1)])
    # The reference is Gauss-Hermite quadrature over beta inside a trapezoid rule over the variance.
    assert_matches(
        bj.chib(KEY, bj.gibbs.tobit(X, data["durable"], prior=(0, 10), variance_prior=(2, 25))), -35.507694
    )


def test_chib_under_jit_detects_undeclared_labels():
    sampler, expected = build_unlabelled_mixture()
    result = jax.jit(bj.chib)(KEY, sampler)
    assert result.status == bj.Status.OK and result.log_z == pytest.approx(expected, abs=1e-3)


def test_chib_jeliazkov_under_jit_fits_proposal_of_plain_call(assert_right):
    # Six modes are more than the fit at the modes can hold, so the pilot falls back to SMC.
    means = 12 * np.column_stack([np.cos(np.arange(6)), np.sin(np.arange(6))])
    model, truth, _ = hard_problems.gaussian_modes(np.full(6, 1 / 6), means, np.ones(6))
    assert_right(jax.jit(lambda key: bj.chib_jeliazkov(key, model, tol=0.02))(KEY), truth, tol=0.02)


def test_chib_jeliazkov_with_traced_data_matches_closed_form(assert_right):
    model = bj.Model.from_priors({"x": dist.Normal()}, lambda p, y: dist.Normal(p["x"]).log_prob(y), 0.0)
    result = jax.jit(lambda y: bj.chib_jeliazkov(KEY, model.with_data(y)))(1.0)
    assert_right(result, stats.norm.logpdf(1, 0, np.sqrt(2)))


def test_empirical_bayes_of_sun_probit_matches_quadrature():
    y = np.arange(10) < 9

    def compute_log_z(sd):
        grid = np.linspace(-12, 12, 4001)
        return np.log(
            np.trapezoid(stats.norm.pdf(grid, 0, sd) * stats.norm.cdf(grid) ** 9 * stats.norm.sf(grid), grid)
        )

    best = optimize.minimize_scalar(lambda sd: -compute_log_z(sd), bounds=(0.1, 3), method="bounded").x
    result = bj.empirical_bayes(
        KEY, lambda sd: bj.sun.probit(np.ones((10, 1)), y, prior=bj.sun.normal(0.0, sd)), 0.5
    )
    assert result.hyperparameters == pytest.approx(best, rel=0.03)


def test_empirical_bayes_fails_when_the_hyperparameter_moves_a_discontinuity():
    def build_step_model(edge):
        return bj.Model.from_priors(
            {"t": dist.Normal()}, lambda params, edge: jax.numpy.where(params["t"] > edge, 0.0, -1.0), edge
        )

    with pytest.warns(bj.EvidenceWarning, match="NOT_CONVERGED"):
        assert bj.empirical_bayes(KEY, build_step_model, 0.0).status == bj.Status.NOT_CONVERGED


def compute_log_normal_evidence(y, mean, covariance, shape, scale):
    """For y ~ N(mean, covariance + v I) and an inverse gamma v, by quadrature over log v."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    terms = stats.norm.logpdf(
        (y - mean) @ eigenvectors, 0, np.sqrt(eigenvalues + np.exp(LOG_VARIANCES)[:, None])
    ).sum(1)
    return logsumexp(
        terms + stats.invgamma.logpdf(np.exp(LOG_VARIANCES), shape, scale=scale) + LOG_VARIANCES
    ) + np.log(STEP)


def test_chib_sums_over_all_labellings_of_mixture():
    y = np.array([-10.2, -10, -9.5, -0.3, 0, 0.4, 9.6, 10, 10.1])
    by_subset = np.zeros(2**9)
    for size in range(1, 10):
        for subset in itertools.combinations(range(9), size):
            by_subset[np.sum(2 ** np.array(subset))] = gammaln(size + 1) + compute_log_normal_evidence(
                y[list(subset)], 0, np.full((size, size), 100.0), 3, 1
            )
    allocations = np.array(list(itertools.product(range(3), repeat=9)))
    terms = sum(by_subset[(allocations == component) @ 2 ** np.arange(9)] for component in range(3))
    truth = logsumexp(terms) + gammaln(3) - gammaln(12)
    assert_matches(bj.chib(KEY, bj.gibbs.mixture(y, 3, mean_prior=(0, 10), variance_prior=(3, 1))), truth)


def test_chib_stderr_is_calibrated():
    test_chib.test_chib_stderr_is_calibrated_on_closed_form(seed_count=200)


def test_chib_jeliazkov_stderr_is_calibrated_with_automatic_proposal():
    test_chib_jeliazkov.test_chib_jeliazkov_stderr_is_calibrated_on_beta_binomial(100, proposal=None)


def test_tobit_sweeps_preserve_joint_distribution():
    test_ready_made.test_sweeps_preserve_joint_distribution(test_ready_made.simulate_tobit, 3000)


def test_equal_variance_mixture_sweeps_preserve_joint_distribution():
    test_ready_made.test_sweeps_preserve_joint_distribution(
        test_ready_made.simulate_equal_variance_mixture, 3000
    )


def test_sample_with_exact_and_metropolis_blocks_matches_prior_moments():
    draws = bj.gibbs.sampler(MODEL, [EXACT_BLOCK, METROPOLIS_BLOCK]).sample(jax.random.key(0), 4000)
    assert draws.reliable and draws["c"].shape == (8, 4000, 2)
    for name, mean, sd in [("a", 1, 2), ("b", 1.5, 0.75**0.5), ("c", 0, 1)]:
        assert abs(draws[name].mean() - mean) < 4 * sd / np.sqrt(draws.ess)
        assert abs(draws[name].std() - sd) < 4 * sd / np.sqrt(draws.ess)


def test_predictive_samples_from_sun_posterior():
    # Under a standard normal prior Phi(beta) is uniform, so this is the rule of succession.
    posterior = bj.sun.probit(np.ones((4, 1)), [0, 1, 1, 1], prior=bj.sun.normal(0.0, 1.0))

    def get_outcome(beta):
        return dist.Bernoulli(jax.scipy.stats.norm.cdf(beta[0]))

    single = bj.predictive(KEY, posterior, get_outcome)
    assert single.mean == pytest.approx(4 / 6, abs=0.012) and single.log_density(2) == -np.inf
    table = bj.compare(
        {
            name: bj.Evidence.of(np.log(z), 0.0, bj.Status.OK, "exact")
            for name, z in [("free", 1 / 20), ("fair", 1 / 16)]
        }
    )
    with pytest.raises(ValueError, match="model 'free' has no draws"):
        bj.predictive(KEY, table, get_outcome)
    averaged = bj.predictive(
        KEY, table, get_outcome, posteriors={"free": posterior, "fair": bj.Draws(np.zeros((4000, 1)))}
    )
    assert averaged.mean == pytest.approx((16 * 4 / 6 + 20 / 2) / 36, abs=0.006)


def test_user_moves_recover_prior_with_calibrated_stderr():
    prior = {"one": 0.2, "two": 0.5, "other": 0.3}
    results = [
        bj.reversible_jump(
            jax.random.key(seed), RATE_MODELS, [SPLIT, SHIFT], prior=prior, proposals=FITS, tol=0.05
        )
        for seed in range(60)
    ]
    for name, probability in prior.items():
        scores = np.array(
            [(result.probability[name] - probability) / result.stderr[name] for result in results]
        )
        assert abs(scores.mean()) < 4 / np.sqrt(60) and abs(scores.std() - 1) < 4 / np.sqrt(120)
    assert np.mean([result.draws["two"]["rate"].mean() for result in results]) == pytest.approx(3, abs=0.03)


@pytest.mark.parametrize("start", [{"mean": 0.0, "sd": 1.0}, {"mean": 40.0, "sd": 300.0}])
def test_empirical_bayes_matches_closed_form(start):
    result = bj.empirical_bayes(KEY, build_model, start)
    assert result.status is bj.Status.OK
    assert result.hyperparameters == pytest.approx({"mean": 5, "sd": np.sqrt(Y.var() - 1)}, rel=0.02)
    assert result.evidence.log_z == pytest.approx(stats.norm.logpdf(Y, 5, Y.std()).sum(), abs=0.002)
    assert "sd" in repr(result)


def test_prior_sensitivity_and_gradient_match_closed_form():
    sd = np.array([1.0, 4.0, 100.0, 0.0])
    with pytest.warns(bj.EvidenceWarning):
        result = bj.prior_sensitivity(
            KEY, build_model, build_model({"mean": 5.0, "sd": 3.0}), {"mean": 0 * sd, "sd": sd}
        )
    variance = 1 + sd[:3] ** 2
    expected = (
        stats.norm.logpdf(Y[:, None], 0, np.sqrt(variance)).sum(0)
        - stats.norm.logpdf(Y, 5, np.sqrt(10)).sum()
    )
    assert (np.abs(result.log_bayes_factor[:3] - expected) < 4 * result.stderr[:3]).all()
    np.testing.assert_allclose(
        result.gradient["sd"][:3], sd[:3] * (Y @ Y / variance - 3) / variance, rtol=0.01
    )
    assert np.isnan([result.log_bayes_factor[3], result.gradient["sd"][3]]).all()
    assert "very strong against" in repr(result) and len(result.to_frame()) == 4
