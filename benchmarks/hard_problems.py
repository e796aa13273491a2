"""Posteriors that defeat a Gaussian approximation, each with a known evidence."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln, log_ndtr, logsumexp
from scipy import special
from scipy import stats as scipy_stats

import bayesjax as bj
from benchmarks.problems import (
    Problem,
    binary_regression,
    inverse_gamma,
    linear_regression,
    log_integral,
    logit_likelihood,
    normal,
)

EIGHT_SCHOOLS = -31.311347
TURTLES = -156.719732
GALAXY = {(2, True): (-239.7621, 0.0006), (3, True): (-226.8117, 0.0006), (3, False): (-226.7877, 0.0008)}
grid_normal = scipy_stats.norm.logpdf


def schools_data():
    table = bj.datasets.load("eight_schools")
    return table["y"] * 1.0, table["sigma"] * 1.0


def eight_schools(centred):
    def log_prior(params, data):
        mu, tau, theta = params["mu"], params["tau"], params["theta"]
        effects = normal(theta, mu, tau) if centred else normal(theta)
        return normal(mu, 0, 5) + np.log(2) + stats.cauchy.logpdf(tau, 0, 5) + effects.sum()

    def log_likelihood(params, data):
        theta = params["theta"] if centred else params["mu"] + params["tau"] * params["theta"]
        return normal(data[0], theta, data[1]).sum()

    params = {"mu": bj.real(), "tau": bj.positive(), "theta": bj.real(8)}
    return Problem(bj.Model(params, log_prior, log_likelihood, schools_data()), EIGHT_SCHOOLS)


def turtles_data():
    table = bj.datasets.load("turtles")
    return table["survived"], table["weight"], table["clutch"] - 1


def turtles(clutch_effects=True):
    def log_prior(params, data):
        total = normal(params["alpha"], 0, np.sqrt(10)).sum()
        if clutch_effects:
            total += normal(params["b"], 0, jnp.sqrt(params["variance"])).sum() - 2 * jnp.log1p(
                params["variance"]
            )
        return total

    def log_likelihood(params, data):
        survived, weight, clutch = data
        eta = (
            params["alpha"][0] + params["alpha"][1] * weight + (params["b"][clutch] if clutch_effects else 0)
        )
        return log_ndtr((2 * survived - 1) * eta).sum()

    params = {"alpha": bj.real(2)} | ({"variance": bj.positive(), "b": bj.real(31)} if clutch_effects else {})
    model = bj.Model(params, log_prior, log_likelihood, turtles_data())
    return Problem(model, TURTLES if clutch_effects else -156.47859)


def mixture_likelihood(params, y):
    terms = jnp.log(params["w"]) + normal(y[:, None], params["mu"], jnp.sqrt(params.get("variance", 1.0)))
    return logsumexp(terms, 1).sum()


def galaxy(k, shared_variance):
    def log_prior(params, y):
        return (
            normal(params["mu"], 20, 10).sum()
            + inverse_gamma(params["variance"], 3.0, 20.0).sum()
            + gammaln(k)
        )

    params = {
        "mu": bj.real(k),
        "variance": bj.positive() if shared_variance else bj.positive(k),
        "w": bj.simplex(k),
    }
    model = bj.Model(params, log_prior, mixture_likelihood, bj.datasets.load("galaxy")["velocity"])
    return Problem(model, *GALAXY[k, shared_variance])


def small_mixture(k, y):
    """Unit variances, N(0, 100) means and uniform weights. The truth sums over all allocations."""
    y = np.asarray(y, float)
    member = np.array(list(itertools.product(range(k), repeat=len(y))))[:, :, None] == np.arange(k)
    count, total = member.sum(1), np.einsum("anj,n->aj", member, y)
    terms = special.gammaln(count + 1) - np.log1p(100 * count) / 2 + total**2 / (2 * (count + 0.01))
    truth = (
        special.logsumexp(terms.sum(1))
        + special.gammaln(k)
        - special.gammaln(k + len(y))
        + grid_normal(y).sum()
    )

    def log_prior(params, y):
        return normal(params["mu"], 0, 10).sum() + gammaln(k)

    return Problem(bj.Model({"mu": bj.real(k), "w": bj.simplex(k)}, log_prior, mixture_likelihood, y), truth)


def wide_prior(params, data):
    return normal(params["x"], 0, 10).sum()


def modes_likelihood(params, data):
    weights, means, sds = data
    return logsumexp(jnp.log(weights) + normal(params["x"], means, sds[:, None]).sum(1))


def gaussian_modes(weights, means, sds):
    weights, means, sds = map(np.array, (weights, means, sds))
    truth = special.logsumexp(np.log(weights) + grid_normal(means, 0, np.hypot(10, sds)[:, None]).sum(1))
    return Problem(
        bj.Model({"x": bj.real(means.shape[1])}, wide_prior, modes_likelihood, (weights, means, sds)), truth
    )


def two_modes(dim=5, narrow=0.7):
    return gaussian_modes([0.75, 0.25], [[-5.0] * dim, [5.0] * dim], [1.0, narrow])


def scattered_modes(count=9, dim=3):
    rng = np.random.default_rng(1)
    return gaussian_modes(
        rng.dirichlet(np.ones(count)), rng.normal(0, 8, (count, dim)), rng.uniform(0.2, 1, count)
    )


def ridge_likelihood(params, data):
    return normal(params["y"], params["x"] ** 2, 0.05) + normal(params["x"], 1.0, 1.0)


def ridge():
    """A thin parabola that runs into the top of a uniform prior at both ends."""

    def over_y(x):
        inside = special.ndtr((2 - x**2) / 0.05) - special.ndtr((-1 - x**2) / 0.05)
        return np.log(inside + 1e-300) + grid_normal(x, 1, 1) - np.log(18)

    params = {"x": bj.interval(-3, 3), "y": bj.interval(-1, 2)}
    model = bj.Model(params, lambda params, data: -np.log(18), ridge_likelihood)
    return Problem(model, log_integral(over_y, np.linspace(-3, 3, 6001)))


SCALES = np.array([1e-5, 1e-2, 1.0, 1e3, 1e5])
MIXING = np.tril(np.ones((5, 5))) * 4


def scales():
    """Correlated parameters whose scales differ by 1e10."""
    model = bj.Model(
        {"x": bj.real(5)},
        lambda params, data: normal(params["x"], 2 * SCALES, SCALES).sum(),
        lambda params, data: normal(MIXING @ (params["x"] / SCALES)).sum(),
    )
    return Problem(
        model, scipy_stats.multivariate_normal.logpdf(2 * MIXING.sum(1), cov=np.eye(5) + MIXING @ MIXING.T)
    )


def step_likelihood(params, y):
    return normal(y, jnp.where(np.arange(len(y)) < params["change"], *params["level"])).sum()


def step_data():
    y = np.random.default_rng(0).normal(size=40) + 1.2 * (np.arange(40) >= 25)
    parts = [
        [
            scipy_stats.multivariate_normal.logpdf(part, cov=np.eye(len(part)) + 9)
            for part in (y[:k], y[k:])
            if len(part)
        ]
        for k in range(1, 41)
    ]
    return y, special.logsumexp([sum(part) for part in parts]) - np.log(40)


def discontinuous():
    """A change in level at an unknown, continuous time."""
    y, truth = step_data()
    params = {"change": bj.interval(0, 40), "level": bj.real(2)}
    return Problem(
        bj.Model(params, lambda p, y: normal(p["level"], 0, 3).sum() - np.log(40), step_likelihood, y), truth
    )


def grouped_data(groups, size, sd, binary):
    """Outcomes with N(mu, tau^2) group effects; mu ~ N(0, 4), tau ~ HalfNormal(1). Also the evidence."""
    rng = np.random.default_rng(0)
    eta = np.repeat(0.5 + sd * rng.normal(size=groups), size)
    y = (rng.random(len(eta)) < special.expit(eta)) * 1.0 if binary else eta + rng.normal(size=len(eta))
    totals = y.reshape(groups, size).sum(1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def log_joint(mu, log_tau):
        tau = np.exp(log_tau)
        if binary:
            effect = mu[..., None] + tau[..., None] * nodes
            likelihood = sum(
                count
                * special.logsumexp(
                    total * effect - size * np.logaddexp(0, effect), -1, b=weights / weights.sum()
                )
                for total, count in zip(*np.unique(totals, return_counts=True), strict=True)
            )
        else:
            variance, means = tau**2 + 1 / size, totals / size
            between = groups * (np.log(variance * size) + (means.var() + (mu - means.mean()) ** 2) / variance)
            likelihood = grid_normal(y, np.repeat(means, size)).sum() - between / 2
        return likelihood + grid_normal(mu, 0, 2) + np.log(2) + grid_normal(tau) + log_tau

    step = 0.4 / np.sqrt(groups)
    truth = log_integral(log_joint, 0.5 + step * np.arange(-60, 61), np.arange(-12, 2, step))
    return (y, np.repeat(np.arange(groups), size)), truth


def random_intercepts(groups, size, sd, binary=False, centred=True):
    def log_prior(params, data):
        effects = normal(params["a"], params["mu"], params["tau"]) if centred else normal(params["a"])
        return normal(params["mu"], 0, 2) + np.log(2) + normal(params["tau"]) + effects.sum()

    def log_likelihood(params, data):
        y, group = data
        eta = (params["a"] if centred else params["mu"] + params["tau"] * params["a"])[group]
        return (jax.nn.log_sigmoid((2 * y - 1) * eta) if binary else normal(y, eta)).sum()

    data, truth = grouped_data(groups, size, sd, binary)
    params = {"mu": bj.real(), "tau": bj.positive(), "a": bj.real(groups)}
    return Problem(bj.Model(params, log_prior, log_likelihood, data), truth)


def random_slopes(groups=20, size=6):
    """Centred intercepts and slopes, which interact within each group."""
    rng = np.random.default_rng(2)
    X = np.stack([np.ones((groups, size)), rng.normal(1, 1, (groups, size))], -1)
    y = np.einsum("gnj,gj->gn", X, rng.normal(size=(groups, 2)) * [0.3, 0.6]) + rng.normal(
        size=(groups, size)
    )

    def log_joint(first, second):
        log_tau = np.stack(np.broadcast_arrays(first, second), -1)
        tau = np.exp(log_tau)[..., None, :]
        inner = np.eye(2) + tau[..., None] * (X.mT @ X) * tau[..., None, :]
        pull = tau * np.einsum("gnj,gn->gj", X, y)
        gain = (
            np.sum(pull * np.linalg.solve(inner, pull[..., None])[..., 0], -1) - np.linalg.slogdet(inner)[1]
        )
        return (
            grid_normal(y).sum()
            + gain.sum(-1) / 2
            + (np.log(2) + grid_normal(np.exp(log_tau)) + log_tau).sum(-1)
        )

    model = bj.Model(
        {"tau": bj.positive(2), "b": bj.real(groups, 2)},
        lambda p, data: (np.log(2) + normal(p["tau"])).sum() + normal(p["b"], 0, p["tau"]).sum(),
        lambda p, data: normal(data[1], jnp.einsum("gnj,gj->gn", data[0], p["b"])).sum(),
        (X, y),
    )
    return Problem(model, log_integral(log_joint, *[np.arange(-12, 2, 0.1)] * 2))


def shrinkage(columns=12, rows=40):
    """Regression coefficients that share an unknown scale: a funnel whose effects all interact."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    y = X @ rng.normal(0, 0.1, columns) + rng.normal(size=rows)

    def log_joint(log_tau):
        return scaled_normal(y, X, log_tau) + np.log(2) + grid_normal(np.exp(log_tau)) + log_tau

    model = bj.Model(
        {"tau": bj.positive(), "beta": bj.real(columns)},
        lambda p, data: np.log(2) + normal(p["tau"]) + normal(p["beta"], 0, p["tau"]).sum(),
        lambda p, data: normal(data[1], data[0] @ p["beta"]).sum(),
        (X, y),
    )
    return Problem(model, log_integral(log_joint, np.arange(-16, 3, 0.02)))


def random_walk(length=30):
    """A latent level whose step size is unknown: every state interacts with the next."""
    rng = np.random.default_rng(7)
    y = np.cumsum(rng.normal(0, 0.15, length)) + rng.normal(size=length)
    return Problem(
        bj.Model(
            {"log_tau": bj.real(), "level": bj.real(length)},
            lambda p, y: (
                normal(p["log_tau"], -1, 1.5)
                + normal(jnp.diff(p["level"], prepend=0), 0, jnp.exp(p["log_tau"])).sum()
            ),
            lambda p, y: normal(y, p["level"]).sum(),
            y,
        ),
        log_integral(
            lambda t: scaled_normal(y, np.tri(length), t) + grid_normal(t, -1, 1.5), np.arange(-16, 3, 0.02)
        ),
    )


def scaled_normal(y, X, log_tau):
    """The log density of y = X beta + N(0, I) with beta ~ N(0, tau^2 I), for each log tau."""
    spectrum, axes = np.linalg.eigh(X @ X.T)
    return grid_normal(y @ axes, 0, np.sqrt(1 + np.exp(2 * log_tau)[:, None] * spectrum)).sum(1)


def beta_binomial(groups=40):
    """Rates with a Beta(a, b) prior, whose conditionals are far from normal where a count is zero."""
    rng = np.random.default_rng(4)
    counts = rng.binomial(20, rng.beta(2, 12, groups))

    def log_joint(log_a, log_b):
        a, b = np.exp(log_a)[..., None], np.exp(log_b)[..., None]
        return (
            scipy_stats.betabinom.logpmf(counts, 20, a, b).sum(-1)
            + grid_normal(log_a, 1, 1.5)
            + grid_normal(log_b, 1, 1.5)
        )

    def log_prior(p, counts):
        a, b = jnp.exp(p["log_shape"])
        rates = (
            (a - 1) * jnp.log(p["rate"])
            + (b - 1) * jnp.log1p(-p["rate"])
            + gammaln(a + b)
            - gammaln(a)
            - gammaln(b)
        )
        return normal(p["log_shape"], 1, 1.5).sum() + rates.sum()

    params = {"log_shape": bj.real(2), "rate": bj.interval(0, 1, groups)}
    model = bj.Model(
        params, log_prior, lambda p, counts: stats.binom.logpmf(counts, 20, p["rate"]).sum(), counts
    )
    return Problem(model, log_integral(log_joint, *[np.arange(-4, 10, 0.05)] * 2))


def separated_logistic():
    """Perfect separation under a wide prior: a wedge with a soft wall."""
    X = np.column_stack([np.ones(12), np.linspace(-1, 1, 12)])
    sign = np.sign(X[:, 1])

    def log_joint(a, b):
        eta = a[..., None] + b[..., None] * X[:, 1]
        return special.log_expit(sign * eta).sum(-1) + grid_normal(a, 0, 20) + grid_normal(b, 0, 20)

    truth = log_integral(log_joint, np.arange(-40, 40, 0.25), np.arange(-20, 140, 0.25))
    return Problem(binary_regression(logit_likelihood, X, sign > 0, 0, 20), truth)


def poisson_likelihood(params, data):
    return stats.poisson.logpmf(data["y"], jnp.exp(data["X"] @ params["beta"])).sum()


def unscaled(counts):
    """Incomes in dollars under a vague prior: at nearly all of its draws the likelihood overflows."""
    rng = np.random.default_rng(8)
    income = rng.lognormal(10.5, 0.5, 120)
    y = rng.poisson(2, 120) if counts else rng.random(120) < 0.6

    def log_joint(a, b):
        eta = a[..., None] + b[..., None] * income
        terms = scipy_stats.poisson.logpmf(y, np.exp(eta)) if counts else special.log_expit((2 * y - 1) * eta)
        return terms.sum(-1) + grid_normal(a, 0, 100) + grid_normal(b, 0, 100)

    truth = log_integral(log_joint, np.arange(-4, 5, 0.03), np.arange(-1e-4, 1e-4, 1e-6))
    X = np.column_stack([np.ones(120), income])
    return Problem(binary_regression(poisson_likelihood if counts else logit_likelihood, X, y, 0, 100), truth)


def cauchy_tails():
    """One Cauchy observation under a far wider Cauchy prior, in three dimensions."""
    model = bj.Model(
        {"x": bj.real(3)},
        lambda p, data: stats.cauchy.logpdf(p["x"], 0, 100).sum(),
        lambda p, data: stats.cauchy.logpdf(3.0, p["x"]).sum(),
    )
    return Problem(model, 3 * scipy_stats.cauchy.logpdf(3, 0, 101))


def lasso(dim=40):
    """Laplace priors, so that the mode sits on kinks; a rotation by the data makes no coordinate simple."""
    rng = np.random.default_rng(5)
    y, rotation = rng.normal(0, 1.5, dim), scipy_stats.ortho_group.rvs(dim, random_state=rng)
    truth = np.sum(np.logaddexp(special.log_ndtr(y - 1) - y, special.log_ndtr(-y - 1) + y) + 0.5 - np.log(2))
    model = bj.Model(
        {"x": bj.real(dim)},
        lambda p, data: stats.laplace.logpdf(data[1] @ p["x"]).sum(),
        lambda p, data: normal(data[0], data[1] @ p["x"]).sum(),
        (y, rotation),
    )
    return Problem(model, truth)


def frequency():
    """A sinusoid of unknown frequency: one narrow peak among many."""
    rng = np.random.default_rng(6)
    time = np.sort(rng.uniform(0, 50, 40))
    y = np.sin(2.3 * time) + rng.normal(size=40)

    def over_amplitude(omega):
        wave = np.sin(omega[:, None] * time)
        precision = 1 + np.sum(wave**2, 1)
        return grid_normal(y).sum() + ((wave @ y) ** 2 / precision - np.log(precision)) / 2 - np.log(5)

    model = bj.Model(
        {"omega": bj.interval(0, 5), "amplitude": bj.real()},
        lambda p, data: normal(p["amplitude"]) - np.log(5),
        lambda p, data: normal(data[1], p["amplitude"] * jnp.sin(p["omega"] * data[0])).sum(),
        (time, y),
    )
    return Problem(model, log_integral(over_amplitude, np.arange(0.00025, 5, 0.0005)))


def two_sided_effects(dim=6):
    """Each coordinate is known only up to its sign, and the prior favours one: 2^d unequal modes."""
    model = bj.Model(
        {"x": bj.real(dim)},
        lambda p, data: normal(p["x"], 0.5, 2).sum(),
        lambda p, data: normal(4.0, p["x"] ** 2, 0.5).sum(),
    )
    one = log_integral(lambda x: grid_normal(x, 0.5, 2) + grid_normal(4, x**2, 0.5), np.arange(-5, 5, 0.01))
    return Problem(model, dim * one)


BUILDERS = {
    "eight schools, centred": partial(eight_schools, True),
    "eight schools, non-centred": partial(eight_schools, False),
    "turtles, fixed": partial(turtles, False),
    "turtles, clutch effects": turtles,
    "galaxy k=2": partial(galaxy, 2, True),
    "galaxy k=3": partial(galaxy, 3, True),
    "galaxy k=3, own variances": partial(galaxy, 3, False),
    "two modes": two_modes,
    "ridge at a bound": ridge,
    "scales 1e10 apart": scales,
    "discontinuous": discontinuous,
    "regression d=500": partial(linear_regression, 500, 1000),
    "500 groups, normal": partial(random_intercepts, 500, 5, 0.7),
    "500 groups, binary": partial(random_intercepts, 500, 8, 0.7, binary=True, centred=False),
    "60 groups, no real spread": partial(random_intercepts, 60, 4, 0.0, binary=True),
    "random slopes": random_slopes,
    "shared shrinkage": shrinkage,
    "latent random walk": random_walk,
    "beta-binomial": beta_binomial,
    "three labels, n=9": partial(small_mixture, 3, [-8.3, -8, -7.5, -0.4, 0, 0.6, 7.2, 8, 8.4]),
    "five labels, n=7": partial(small_mixture, 5, [-12, -11.5, -4, 3, 3.5, 9, 15]),
    "nine scattered modes": scattered_modes,
    "narrow second mode": partial(two_modes, 5, 0.4),
    "separated logistic": separated_logistic,
    "unscaled Poisson": partial(unscaled, True),
    "unscaled logit": partial(unscaled, False),
    "cauchy tails": cauchy_tails,
    "lasso d=40": lasso,
    "unknown frequency": frequency,
    "64 sign modes": two_sided_effects,
}
