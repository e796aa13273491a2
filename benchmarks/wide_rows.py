"""The rows of `benchmarks.wide`. Each maps a scale to a call, and to a function from its result to the floor.

The model is a Poisson regression with 400 rows and 7 columns, which no setting of the library was tuned on.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bayesjax as bj
from benchmarks.harness import measure_median_seconds

KEY = jax.random.key(0)
ROWS = {}
DIM = 7


def register_row(name):
    return lambda build: ROWS.setdefault(name, build)


def simulate(scale, columns=DIM, seed=11):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(400 * scale), rng.normal(size=(400 * scale, columns - 1))])
    eta = X[:, :4] @ [0.5, 0.4, -0.3, 0.1]
    return X, rng.poisson(np.exp(eta)), eta + rng.normal(size=len(eta))


def log_prior(params, data):
    return jax.scipy.stats.norm.logpdf(params["beta"]).sum()


def log_likelihood(params, data):
    eta = data[0] @ params["beta"]
    return (data[1] * eta - jnp.exp(eta) - jax.scipy.special.gammaln(data[1] + 1.0)).sum()


def build_poisson(scale, columns=DIM):
    return bj.Model({"beta": bj.real(columns)}, log_prior, log_likelihood, simulate(scale, columns)[:2])


def time_compiled(function, *args, float64=True):
    with jax.enable_x64(float64):
        compiled, args = jax.jit(function), jax.device_put(args)
        return measure_median_seconds(lambda: compiled(*args), 3)


def time_evaluation(model, gradient=False, float64=True):
    """The seconds of one evaluation among many."""
    points = 0.1 * np.random.default_rng(0).normal(size=(2048, model.dim))
    return (
        time_compiled(
            type(model).scores if gradient else type(model).log_densities, model, points, float64=float64
        )
        / 2048
    )


def build_evaluation_floor(model, **options):
    return lambda result: np.sum(result.diagnostics["evaluations"]) * time_evaluation(model, **options)


def build_probit_model(X, y):
    return bj.sun.probit(X, y, prior=bj.sun.normal(0.0, 2.0)).to_model()


def register_estimator(name, call, given_draws=False, gradient=False):
    @register_row(name)
    def build(scale):
        model = build_poisson(scale)
        draws = (bj.evidence(jax.random.key(1), model).draws,) if given_draws else ()
        return lambda: call(KEY, model, *draws), build_evaluation_floor(model, gradient=gradient)


register_estimator("evidence", bj.evidence)
register_estimator(
    "evidence, given draws", lambda key, model, draws: bj.evidence(key, model, draws=draws), True
)
register_estimator("bridge_sampling", bj.bridge_sampling, True)
register_estimator("reciprocal_importance_sampling", bj.reciprocal_importance_sampling, True)
register_estimator("thames", bj.thames, True)
register_estimator("smc", functools.partial(bj.smc, tol=0.1, num_particles=2048), gradient=True)


@register_row("evidence, jit")
def _(scale):
    model, call = build_poisson(scale), jax.jit(functools.partial(bj.evidence, method="importance_sampling"))
    return lambda: call(KEY, model), build_evaluation_floor(model, float64=False)


@register_row("evidence, jit of vmap")
def _(scale):
    model, keys = build_poisson(scale), jax.random.split(KEY, 8)
    call = jax.jit(jax.vmap(functools.partial(bj.importance_sampling), (0, None)))
    return lambda: call(keys, model), build_evaluation_floor(model, float64=False)


@register_row("evidence, grad")
def _(scale):
    model = build_poisson(scale)

    def log_z(X):
        result = bj.evidence(KEY, model.with_data((X, model.data[1])))
        return result.log_z, result

    both = (
        build_evaluation_floor(model, float64=False),
        build_evaluation_floor(model, gradient=True, float64=False),
    )
    return lambda: jax.grad(log_z, has_aux=True)(model.data[0])[1], lambda result: sum(
        f(result) for f in both
    )


@register_row("evidence_batch")
def _(scale):
    model = build_poisson(1)
    data = tuple(
        map(np.stack, zip(*(simulate(1, seed=seed)[:2] for seed in range(128 * scale)), strict=True))
    )
    return lambda: bj.evidence_batch(KEY, model, data), build_evaluation_floor(model)


def build_hierarchy(scale):
    groups = 30 * scale
    rng = np.random.default_rng(12)
    y = rng.poisson(np.exp(rng.normal(1, 0.5, (groups, 1))), (groups, 6))
    normal = jax.scipy.stats.norm.logpdf
    return bj.Model(
        {"mean": bj.real(), "log_sd": bj.real(), "effect": bj.real(groups)},
        lambda p, y: (
            normal(p["mean"])
            + normal(p["log_sd"])
            + normal(p["effect"], p["mean"], jnp.exp(p["log_sd"])).sum()
        ),
        lambda p, y: (y * p["effect"][:, None] - jnp.exp(p["effect"][:, None])).sum(),
        y,
    )


@register_row("evidence, hierarchical")
def _(scale):
    model = build_hierarchy(scale)
    return lambda: bj.evidence(KEY, model), build_evaluation_floor(model, gradient=True)


@register_row("importance_sampling, by draws")
def _(scale):
    model = build_poisson(1)
    return lambda: bj.importance_sampling(KEY, model, num_draws=2**17 * scale), build_evaluation_floor(model)


@register_row("evidence, by dimensions")
def _(scale):
    model = build_poisson(10, 10 * scale)
    return lambda: bj.evidence(KEY, model), build_evaluation_floor(model)


@register_row("compare, by models")
def _(scale):
    # The floor is reading each result's `log_z`.
    results = {index: bj.Evidence.of(-float(index), 0.01, 0, "given") for index in range(100 * scale)}
    return lambda: bj.compare(results).errors, lambda _: measure_median_seconds(
        lambda: [r.log_z for r in results.values()], 3
    )


@register_row("from_numpyro")
def _(scale):
    import numpyro
    import numpyro.distributions as dist

    def program(X, y):
        numpyro.sample(
            "y", dist.Poisson(jnp.exp(X @ numpyro.sample("beta", dist.Normal().expand([DIM])))), obs=y
        )

    model = bj.from_numpyro(program, *simulate(scale)[:2])
    return lambda: bj.evidence(KEY, model), build_evaluation_floor(model)


@register_row("from_pymc")
def _(scale):
    import pymc as pm

    X, y, _ = simulate(scale)
    with pm.Model() as source:
        pm.Poisson("y", pm.math.exp(X @ pm.Normal("beta", shape=DIM)), observed=y)
    model = bj.from_pymc(source)
    return lambda: bj.evidence(KEY, model), build_evaluation_floor(model)


@register_row("from_numpy")
def _(scale):
    def likelihood(params, data):
        eta = data[0] @ params["beta"]
        return data[1] @ eta - np.exp(eta).sum()

    data = simulate(scale)[:2]
    constant = DIM * np.log(2 * np.pi)
    model = bj.from_numpy(
        {"beta": bj.real(DIM)}, lambda p, _: -(p["beta"] @ p["beta"] + constant) / 2, likelihood, data
    )
    one = (
        measure_median_seconds(lambda: [likelihood({"beta": np.zeros(DIM)}, data) for _ in range(200)], 3)
        / 200
    )
    return lambda: bj.evidence(KEY, model), lambda result: one * result.diagnostics["evaluations"]


def build_formula_model(scale, family):
    X, counts, y = simulate(scale)
    frame = {f"x{j}": X[:, j] for j in range(1, DIM)}
    response = {"poisson": counts, "gaussian": y, "probit": y > 0}[family]
    return bj.regression("y ~ " + " + ".join(frame), frame | {"y": response}, family)


@register_row("regression, poisson")
def _(scale):
    model = build_formula_model(scale, "poisson")
    return lambda: bj.evidence(KEY, model), build_evaluation_floor(model)


@register_row("regression, gaussian")
def _(scale):
    model, rng = build_formula_model(scale, "gaussian"), np.random.default_rng(0)

    def floor(_):
        return measure_median_seconds(
            lambda: (np.linalg.svd(model.data["X"], full_matrices=False), rng.normal(size=(2048, DIM)))
        )

    return lambda: bj.evidence(KEY, model), floor


@register_row("regression, probit")
def _(scale):
    model = build_formula_model(scale, "probit")
    return lambda: bj.evidence(
        KEY, model
    ), lambda result: (result.diagnostics["num_draws"] + 2048) * time_evaluation(model)


@register_row("predictive")
def _(scale):
    model = build_formula_model(1, "poisson")
    result, new = bj.evidence(KEY, model), {f"x{j}": np.linspace(-1, 1, 20 * scale) for j in range(1, DIM)}
    floor = functools.partial(time_compiled, jax.random.poisson, KEY, np.full((4000, 20 * scale), 2.0))
    return lambda: model.predict(KEY, new, result).draws, lambda _: floor()


@register_row("nuts")
def _(scale):
    # The floor is the seven gradients of a short trajectory, for each of 4 x 1,500 steps.
    model = build_poisson(scale)
    return lambda: bj.nuts(KEY, model), lambda _: 7 * 6000 * time_evaluation(model, gradient=True)


@register_row("variational.fit")
def _(scale):
    model = build_poisson(scale)
    return lambda: bj.variational.fit(KEY, model), lambda _: 64_000 * time_evaluation(model, gradient=True)


@register_row("chib_jeliazkov")
def _(scale):
    model = build_poisson(scale)
    return lambda: bj.chib_jeliazkov(
        KEY, model
    ), lambda result: result.diagnostics["sweeps"] * time_evaluation(model)


@register_row("chib, probit")
def _(scale):
    X, _, y = simulate(scale)
    sampler = bj.gibbs.probit(X, y > 0, prior=bj.sun.normal(0.0, 2.0))
    return lambda: bj.chib(
        KEY, sampler, tol=0.05
    ), lambda r: r.diagnostics["sweeps"] * time_evaluation(build_probit_model(X, y > 0), True)


@register_row("reversible_jump")
def _(scale):
    # The floor is one evaluation for each draw that a standard error of 0.005 would take from independent
    # ones.
    models = {columns: build_poisson(scale, columns) for columns in (4, 5)}
    return lambda: bj.reversible_jump(KEY, models).log_prior, lambda _: 0.005**-2 * time_evaluation(models[5])


def simulate_candidates(scale):
    """Tenfold is eight times the subsets."""
    X, _, y = simulate(1, 18 if scale == 1 else 21)
    return X[:, 1:], y


@register_row("selection.linear")
def _(scale):
    # The floor is a logarithm for each.
    X, y = simulate_candidates(scale)
    subsets = np.linspace(1, 2, 2 ** X.shape[1])
    return lambda: bj.selection.linear(KEY, X, y).stderr, lambda _: measure_median_seconds(
        lambda: np.exp(np.log(subsets)), 3
    )


@register_row("selection.logit")
def _(scale):
    X, _, y = simulate(scale)
    floor = functools.partial(time_evaluation, build_probit_model(X, y > 0), True)
    return (
        lambda: bj.selection.logit(KEY, X[:, 1:], y > 0, tol=0.02).stderr,
        lambda _: 0.02**-2 * DIM * floor(),
    )


@register_row("mixture.gaussian")
def _(scale):
    # The floor is the shortest run: 32 chains of 1,280 sweeps, with a density for each point and 8
    # components.
    y = np.random.default_rng(13).normal(size=30 * scale) + 6 * (np.arange(30 * scale) % 2)
    floor = functools.partial(time_compiled, lambda z: jnp.exp(-z * z).sum(), np.ones((4096, len(y), 8)))
    return lambda: bj.mixture.gaussian(KEY, y, max_components=8, tol=0.03).log_prior, lambda _: 10 * floor()


@register_row("change_points.poisson")
def _(scale):
    # The floor is the shortest run: 64 chains of 2,560 sweeps, with four searches among the events each.
    rng = np.random.default_rng(14)
    times = np.sort(np.append(rng.uniform(0, 1, 60 * scale), rng.uniform(0.6, 1, 60 * scale)))
    floor = functools.partial(time_compiled, jnp.searchsorted, times, rng.random(4 * 64 * 2560))
    return lambda: bj.change_points.poisson(KEY, times, (0, 1), tol=0.03).log_prior, lambda _: floor()


def build_box_covariance(scale):
    loadings = np.random.default_rng(15).normal(size=(20 * scale, 400))
    return np.eye(20 * scale) + loadings @ loadings.T / 400


def time_quantiles(count, dim):
    """The time of a matrix product, then a normal cdf and quantile, for each draw."""
    special, inputs = jax.scipy.special, (np.full((2048, dim), 0.3), np.eye(dim))
    return (
        count / 2048 * time_compiled(lambda z, root: special.ndtri(z * special.ndtr(z @ root)).sum(), *inputs)
    )


@register_row("gaussian.log_probability")
def _(scale):
    cov = build_box_covariance(scale)
    return lambda: bj.gaussian.log_probability(KEY, 0.0, cov, 0.0), lambda r: time_quantiles(
        r.diagnostics["num_draws"], len(cov)
    )


@register_row("gaussian.sample_truncated")
def _(scale):
    cov = build_box_covariance(scale)
    return lambda: bj.gaussian.sample_truncated(KEY, 0.0, cov, 0.0, None, 4000), lambda _: time_quantiles(
        4000, len(cov)
    )


def register_conjugate(name, build):
    @register_row(name)
    def _(scale):
        X, _, y = simulate(scale)
        prior = bj.sun.normal(0.0, 2.0)
        floor = functools.partial(time_evaluation, build(X, y, prior).to_model())
        return lambda: build(X, y, prior).evidence(
            KEY
        ), lambda result: result.diagnostics["num_draws"] * floor()


register_conjugate("sun.probit", lambda X, y, prior: bj.sun.probit(X, y > 0, prior=prior))
register_conjugate("sun.tobit", lambda X, y, prior: bj.sun.tobit(X, y.clip(0), 1.0, prior=prior))
register_conjugate(
    "sun.multinomial_probit",
    lambda X, y, prior: bj.sun.multinomial_probit(
        X[: len(y) // 4, :3], np.digitize(y[: len(y) // 4], [0, 1]), prior=prior
    ),
)
