import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from scipy import stats

import bayesjax as bj
from bayesjax.core.observations import find_difference

X, Y = np.array([1.0, -2.0, 0.5]), np.array([0.3, 0.8, -0.5])
IS_OBSERVED = np.array([True, False, True])
Y_WITH_NAN = np.where(IS_OBSERVED, Y, np.nan)
FRAME = pd.DataFrame({"x": X, "y": Y, "label": list("abc")})
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def sample_normal(name, *arguments):
    return sample(name, dist.Normal(*arguments))


def observe_regression(x, y):
    sample("y", dist.Normal(sample_normal("slope") * x), obs=y)


def compute_normal_evidence(y, shared_variance=1.0, noise_variance=1.0):
    return stats.multivariate_normal(
        np.zeros(len(y)), noise_variance * np.eye(len(y)) + shared_variance
    ).logpdf(y)


def compute_prior_and_likelihood(model, **params):
    return float(model.log_prior(params, model.data)), float(model.log_likelihood(params, model.data))


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (lambda frame: observe_regression(frame.x.values, frame["y"]), [FRAME]),
        (observe_regression, [FRAME.x, FRAME.y[::-1]]),
        (
            lambda x, y: observe_regression(jnp.asarray(x * FRAME.x.std() / x.std()), jnp.asarray(y)),
            [FRAME.x, FRAME.y],
        ),
        (lambda frame, names: observe_regression(frame[names[0]].to_numpy(), list(Y)), [FRAME, ["x"]]),
        (lambda config: observe_regression(config.x, config.y), [SimpleNamespace(x=X, y=Y)]),
        (
            lambda data: observe_regression(data["x"][: data["n"]], data["y"]),
            [{"n": 3, "x": X, "y": Y, "prior": "wide"}],
        ),
        (lambda columns: observe_regression(*columns.values()), [{"second": X, "first": Y}]),
    ],
)
def test_python_arguments_give_the_same_likelihood(program, arguments):
    model = bj.from_numpyro(program, *arguments)
    expected = stats.norm.logpdf(Y, 0.7 * X).sum()
    assert compute_prior_and_likelihood(model, slope=0.7)[1] == pytest.approx(expected, rel=1e-6)


def observe_with_obs_mask():
    mean = sample_normal("mean")
    with plate("rows", 3):
        sample("y", dist.Normal(mean), obs=Y_WITH_NAN, obs_mask=IS_OBSERVED)


def observe_with_mask():
    sample("y", dist.Normal(sample_normal("mean")).mask(IS_OBSERVED), obs=Y_WITH_NAN)


def impute_with_flat_site():
    distribution = dist.Normal(sample_normal("mean"))
    sample(
        "y", distribution, obs=jnp.asarray(Y_WITH_NAN).at[1].set(sample("missing", distribution.mask(False)))
    )


def impute_covariate():
    with plate("rows", 2):
        x = sample("x", dist.Normal(), obs=X[:2], obs_mask=IS_OBSERVED[:2])
        sample("y", dist.Normal(x), obs=Y[:2])


def pad_latent_site():
    with plate("rows", 2), handlers.mask(mask=IS_OBSERVED[:2]):
        sample("y", dist.Normal(jnp.log(sample("effect", dist.LogNormal()))), obs=Y[:2])


def scan_random_walk():
    def run_step(previous, y):
        state = sample_normal("state", previous)
        sample("y", dist.Normal(state), obs=y)
        return state, None

    scan(run_step, 0.0, Y[:2])


def scan_increasing_chain():
    scan(lambda previous, _: (sample("state", dist.Uniform(previous, 2.0)), None), 0.0, None, length=2)


def scan_truncated_vector():
    def run_step(previous, _):
        with plate("entries", 2):
            return sample("state", dist.TruncatedNormal(previous, low=0.0)), None

    scan(run_step, jnp.array([0.0, 1.0]), None, length=1)


def sample_ordered_vector():
    sample("x", dist.TransformedDistribution(dist.Normal(np.zeros(2)), dist.transforms.OrderedTransform()))


def branch_on_parameter():
    def sample_uniform(width):
        return lambda _: sample("value", dist.Uniform(0.0, width))

    cond(sample_normal("sign") > 0, sample_uniform(1.0), sample_uniform(3.0), None)


def decenter_site():
    with handlers.reparam(config={"x": LocScaleReparam()}):
        sample("y", dist.Normal(sample_normal("x", 0.0, 2.0)), obs=Y)


def unwrap_angle():
    with handlers.reparam(config={"angle": CircularReparam()}):
        sample("angle", dist.VonMises(1.0, 2.0))


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (observe_with_obs_mask, compute_normal_evidence(Y[IS_OBSERVED])),
        (observe_with_mask, compute_normal_evidence(Y[IS_OBSERVED])),
        (impute_with_flat_site, compute_normal_evidence(Y[IS_OBSERVED])),
        (impute_covariate, stats.norm.logpdf([X[0], *Y[:2]], [0, X[0], 0], [1, 1, 2**0.5]).sum()),
        (pad_latent_site, compute_normal_evidence(Y[:1])),
        (scan_random_walk, stats.multivariate_normal([0, 0], [[2, 1], [1, 3]]).logpdf(Y[:2])),
        (scan_increasing_chain, 0.0),
        (scan_truncated_vector, 0.0),
        (sample_ordered_vector, 0.0),
        (branch_on_parameter, 0.0),
        (decenter_site, compute_normal_evidence(Y, shared_variance=4.0)),
        (unwrap_angle, 0.0),
    ],
)
def test_density_integrates_to_the_evidence(program, expected, integrate_density):
    assert integrate_density(bj.from_numpyro(program)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("compute_factor", "is_in_prior"),
    [
        (lambda mean, y: jnp.where(mean > 0, 0, -jnp.inf), True),
        (lambda mean, y: jnp.log(mean * X > 0).sum(), True),
        (lambda mean, y: -1e10 * (mean < 0), True),
        (lambda mean, y: jnp.where(mean > y.max(), 0, -jnp.inf), False),
        (lambda mean, y: 1e10 * mean, False),
    ],
)
def test_indicator_without_observations_belongs_to_the_prior(compute_factor, is_in_prior):
    def program(y):
        mean = sample_normal("mean")
        factor("constraint", compute_factor(mean, y))
        sample("y", dist.Normal(mean), obs=y)

    model = bj.from_numpyro(program, Y)
    log_prior, log_likelihood = compute_prior_and_likelihood(model, mean=-1.0)
    assert (log_prior < -1e9, log_likelihood < -1e9) == (is_in_prior, not is_in_prior)
    assert model.prior_is_normalized == (model.observations is None) == (not is_in_prior)


@pytest.mark.parametrize(
    "add_density",
    [lambda x: factor("p", dist.Normal().log_prob(x)), lambda x: sample("p", dist.Normal(), obs=x)],
)
def test_density_of_a_flat_site_belongs_to_the_prior(add_density):
    def program():
        mean = sample("mean", FLAT)
        add_density(mean)
        sample("y", dist.Normal(mean), obs=Y)

    log_prior, _ = compute_prior_and_likelihood(bj.from_numpyro(program), mean=0.5)
    assert log_prior == pytest.approx(stats.norm.logpdf(0.5))
    assert compute_prior_and_likelihood(bj.from_numpyro(program, improper=("mean",)), mean=0.5)[0] == 0


def test_flat_site_in_a_residual_stays_improper():
    model = bj.from_numpyro(
        lambda: sample("e", dist.Normal(), obs=Y - sample("m", dist.Normal().mask(False)))
    )
    assert compute_prior_and_likelihood(model, m=0.5)[0] == 0 and not model.prior_is_normalized


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("program", "arguments", "message"),
    [
        (observe_regression, [X, FRAME[["y"]]], r"'y' has shape \(3, 1\).*\(3, 3\)"),
        (observe_regression, [X[:, None], Y], r"'y' has shape \(3,\).*\(3, 3\)"),
        (observe_regression, [X, Y_WITH_NAN], r"'y' has the value nan at index \[1\]"),
        (observe_regression, [Y_WITH_NAN, Y], "x has NaN"),
        (
            lambda y: sample("y", dist.Categorical(logits=sample_normal("a") * X), obs=y),
            [[1, 2, 3]],
            "'y'.*3",
        ),
        (lambda y: sample("y", dist.LogNormal(sample_normal("a")), obs=y), [[1.0, 0.0]], "'y'.*support"),
    ],
)
def test_invalid_observations_raise_with_the_site_name(program, arguments, message):
    with pytest.raises(ValueError, match=message):
        bj.from_numpyro(program, *arguments)


def test_with_data_rejects_names_that_are_not_data():
    model = bj.from_numpyro(lambda y: observe_regression(np.unique(y), y), Y)
    with pytest.raises(ValueError, match="convert the model again"):
        model.with_data({"y": X}).log_density(np.zeros(1))


def test_observations_depend_on_values_and_not_on_sites():
    def observe_in_two_sites(y):
        mean = sample_normal("mean")
        sample("last", dist.Normal(mean), obs=y[2])
        sample("first", dist.StudentT(3.0, mean), obs=y[:2])

    model = pickle.loads(pickle.dumps(bj.from_numpyro(observe_regression, X, Y)))
    split = bj.from_numpyro(observe_in_two_sites, Y.astype("float32"))
    assert split.observations.count == 3 and find_difference(model.observations, split.observations) is None
    assert "3 and 2" in find_difference(
        model.observations, model.with_data({"x": X[:2], "y": Y[:2]}).observations
    )
    masked = bj.from_numpyro(observe_with_obs_mask).observations
    assert masked.count == 2
    assert (
        find_difference(masked, bj.from_numpyro(observe_regression, X[:2], Y[IS_OBSERVED]).observations)
        is None
    )


def test_observations_distinguish_measures_and_rows_across_front_ends():
    def observe_classes(x, y):
        sample("y", dist.Bernoulli(logits=sample_normal("slope") * x), obs=y)

    y = np.array([1, 0, 0])
    logit = bj.regression("y ~ x", FRAME.assign(y=y), "logit").observations
    assert find_difference(logit, bj.from_numpyro(observe_classes, X[::-1], y[::-1]).observations) is None
    assert "different rows" in find_difference(
        logit, bj.from_numpyro(observe_classes, X, y[::-1]).observations
    )
    assert "probability mass" in find_difference(
        logit, bj.from_numpyro(observe_regression, X, y).observations
    )


def test_conversion_runs_under_jit():
    def compute_density(y):
        return bj.from_numpyro(observe_regression, X, y).log_density(jnp.zeros(1))

    assert jax.jit(compute_density)(Y) == pytest.approx(stats.norm.logpdf([0, *Y]).sum(), rel=1e-6)


def test_prior_with_crossing_bounds_is_not_marked_normalized():
    def sample_below_one():
        sample("x", dist.Uniform(sample_normal("lower"), 1.0))

    assert bj.from_numpyro(observe_regression, X, Y).prior_is_normalized
    assert not bj.from_numpyro(sample_below_one).prior_is_normalized


def test_with_data_keeps_pytree_structure_of_recursive_support():
    def program(upper):
        scan(lambda previous, _: (sample("state", dist.Uniform(previous, upper)), None), 0.0, None, length=2)

    model = bj.from_numpyro(program, 2.0)
    assert jax.tree.structure(model.with_data({"upper": 3.0})) == jax.tree.structure(model)


def test_converting_new_series_compiles_nothing(count_compilations):
    def program(x, y):
        sample("y", dist.Normal(sample_normal("slope") * jnp.asarray(x)).mask(jnp.asarray(x) > 0), obs=y)

    assert bj.from_numpyro(program, FRAME.x, FRAME.y).observations.count == 2
    assert count_compilations(lambda: bj.from_numpyro(program, FRAME.y, FRAME.x).observations) == 0
