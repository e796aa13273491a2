"""Thousands of logistic data sets (n = 200, d = 5), beside an R loop, vmapped SMC and the bare density.

python -m benchmarks.batch [rate | peers | scale | gradients]
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import bayesjax as bj
from benchmarks import problems
from benchmarks.harness import (
    Score,
    measure_median_seconds,
    memory,
    print_header,
    print_row,
    run_r,
    time_call,
)

ROW_COUNT, DIM, PRIOR_SD = 200, 5, 2.5
CHECKED_COUNT = 200
KEY = jax.random.key(0)


def simulate_data(count, seed=0):
    """An intercept and standard normal covariates, with N(0, 0.7^2) coefficients."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((count, ROW_COUNT, DIM))
    X[..., 0] = 1
    probability = special.expit(np.einsum("bnd,bd->bn", X, rng.normal(0, 0.7, (count, DIM))))
    return {"X": X, "y": rng.random((count, ROW_COUNT)) < probability}


def build_model():
    data = simulate_data(1, seed=99)
    return problems.binary_regression(problems.logit_likelihood, data["X"][0], data["y"][0], 0, PRIOR_SD)


def integrate_log_z(X, y, nodes=7):
    """Adaptive Gauss-Hermite quadrature in NumPy, which shares nothing with the library."""
    signed, beta = (2.0 * y - 1)[:, None] * X, np.zeros(X.shape[1])
    for _ in range(25):
        error_probability = special.expit(-signed @ beta)
        precision = (signed.T * error_probability * (1 - error_probability)) @ signed + np.eye(
            len(beta)
        ) / PRIOR_SD**2
        beta += np.linalg.solve(precision, error_probability @ signed - beta / PRIOR_SD**2)
    root = np.linalg.cholesky(np.linalg.inv(precision))
    axis, weights = np.polynomial.hermite_e.hermegauss(nodes)
    index = np.indices((nodes,) * len(beta)).reshape(len(beta), -1).T
    points = beta + axis[index] @ root.T
    values = special.log_expit(points @ signed.T).sum(1) + stats.norm.logpdf(points, 0, PRIOR_SD).sum(1)
    terms = values + (np.log(weights) + axis**2 / 2)[index].sum(1)
    return special.logsumexp(terms) + np.log(np.diag(root)).sum()


def compute_expected_log_z(data, count=CHECKED_COUNT):
    return np.array(
        [integrate_log_z(X, y) for X, y in zip(data["X"][:count], data["y"][:count], strict=True)]
    )


def compute_rmse(values, expected):
    return float(np.sqrt(np.mean((np.asarray(values)[: len(expected)] - expected[: len(values)]) ** 2)))


def time_density(model, data, point_count):
    """The best time, over block sizes, to evaluate every data set's density at this many points."""
    is_cpu = jax.default_backend() == "cpu"
    count = 1024 if is_cpu else 8192

    @jax.jit(static_argnums=2)
    def evaluate(data, points, width):
        def sum_densities(data_set):
            return jax.vmap(model.with_data(model.data | data_set).log_density)(points).sum()

        return jax.lax.map(sum_densities, data, batch_size=width)

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        subset = jax.device_put({name: array[:count] for name, array in data.items()})
        points = jax.random.normal(KEY, (point_count, DIM))
        widths = (1, 8, 64) if is_cpu else (1024, 8192)
        return (
            min(measure_median_seconds(lambda width=w: evaluate(subset, points, width), 3) for w in widths)
            / count
        )


def rate(count=10_000):
    model, data = build_model(), simulate_data(count)
    _, cold = time_call(bj.evidence_batch, KEY, model, data)
    results, seconds = time_call(bj.evidence_batch, jax.random.key(1), model, data)
    expected, points = compute_expected_log_z(data), int(np.mean(results.diagnostics["evaluations"]))
    z_scores = np.abs(results.log_z[: len(expected)] - expected) / results.stderr[: len(expected)]
    ratio = seconds / count / time_density(model, data, points)
    print_header(
        "Data sets", "First call, s", "A second", "RMSE", "Covered", "Flagged", "Points", "Over bare (3)"
    )
    estimates = (
        compute_rmse(results.log_z, expected),
        float(np.mean(z_scores < 2)),
        int(np.sum(~results.reliable)),
    )
    print_row(count, cold, round(count / seconds), *estimates, points, ratio)
    return Score(estimates[0], seconds / count), data, expected


class _TemperingState(NamedTuple):
    key: jax.Array
    smc: blackjax.smc.tempered.TemperedSMCState
    log_z: float


@jax.jit
def run_blackjax_smc(keys, data):
    """Adaptive tempering of 1,000 particles, with HMC moves scaled to the particles."""

    def estimate_log_z(key, data_set):
        model = build_model().with_data(data_set | {"mean": 0.0, "sd": PRIOR_SD})

        def build_sampler(particles):
            scales = {"step_size": 0.5, "inverse_mass_matrix": particles.var(0), "num_integration_steps": 3}
            return blackjax.adaptive_tempered_smc(
                model.free_log_prior,
                lambda x: model.log_density(x) - model.free_log_prior(x),
                blackjax.hmc.build_kernel(),
                blackjax.hmc.init,
                blackjax.smc.extend_params(scales),
                blackjax.smc.resampling.systematic,
                target_ess=0.8,
                num_mcmc_steps=1,
            )

        def take_step(state):
            key, step_key = jax.random.split(state.key)
            smc, info = build_sampler(state.smc.particles).step(step_key, state.smc)
            return _TemperingState(key, smc, state.log_z + info.log_likelihood_increment)

        key, start_key = jax.random.split(key)
        particles = PRIOR_SD * jax.random.normal(start_key, (1000, DIM))
        initial = _TemperingState(key, build_sampler(particles).init(particles), 0.0)
        return jax.lax.while_loop(lambda state: state.smc.tempering_param < 1, take_step, initial).log_z

    return jax.vmap(estimate_log_z)(keys, data)


def compare_with_peers():
    our_score, data, expected = rate()
    print_header("Peer", "Data sets", "A second", "RMSE", "Our rate over its", "Its cost over ours", "Target")

    def print_peer(name, values, seconds, target):
        peer = Score(compute_rmse(values, expected), seconds / len(values))
        ratios = round(peer.seconds / our_score.seconds), round(peer.cost / our_score.cost)
        print_row(name, len(values), 1 / peer.seconds, peer.rmse, *ratios, target)

    count = 32 if jax.default_backend() == "cpu" else 1024
    with jax.enable_x64(True):
        arguments = jax.random.split(KEY, count), {name: array[:count] for name, array in data.items()}
        compiled = run_blackjax_smc.lower(*arguments).compile()
        print_peer("blackjax SMC, vmapped", *time_call(compiled, *arguments), "cost 100")
    if jax.default_backend() == "cpu":
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump({name: (array[:20] * 1).tolist() for name, array in data.items()}, file)
            file.flush()
            result = run_r("logit_loop.R", file.name, PRIOR_SD)
        print_peer("R MCMClogit + bridge", result["values"], np.median(result["seconds"]) * 20, "rate 300")


def measure_size(directory, count):
    data = {name: np.load(f"{directory}/{name}.npy", mmap_mode="r")[:count] for name in ("X", "y")}
    model = build_model()
    bj.evidence_batch(KEY, model, {name: array[:10_000] for name, array in data.items()})
    peak, is_running = [0], True

    def track_peak_memory():
        while is_running:
            peak[0] = max(peak[0], memory("RssAnon"))  # Mapped files do not count.
            time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(track_peak_memory)
        results, seconds = time_call(bj.evidence_batch, KEY, model, data)
        is_running = False
    device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    print_row(
        count,
        round(count / seconds),
        int(np.sum(~results.reliable)),
        round(peak[0] / 1e6),
        round(device / 1e6),
    )


def measure_scaling():
    """Each size runs in its own process, on memory-mapped files."""
    print_header("Data sets", "A second", "Flagged", "Peak host MB", "Peak device MB")
    with tempfile.TemporaryDirectory() as directory:
        for name, array in simulate_data(100_000).items():
            np.save(f"{directory}/{name}.npy", array)
        for count in (10_000, 100_000):
            subprocess.run(
                [sys.executable, "-m", "benchmarks.batch", "--size", directory, str(count)], check=True
            )


def compute_conjugate_log_z(data):
    """The closed form for `problems.conjugate_regression`, which JAX differentiates exactly."""
    X, y, precision, shape, rate = (data[name] for name in ("X", "y", "precision", "shape", "rate"))
    posterior = jnp.diag(precision) + X.T @ X
    centre = jnp.linalg.solve(posterior, precision * data["mean"] + X.T @ y)
    misfit = jnp.sum((y - X @ centre) ** 2) + precision @ (centre - data["mean"]) ** 2
    volume = (jnp.log(precision).sum() - jnp.linalg.slogdet(posterior)[1] - len(y) * np.log(2 * np.pi)) / 2
    gammas = jax.scipy.special.gammaln(shape + len(y) / 2) - jax.scipy.special.gammaln(shape)
    return volume + shape * jnp.log(rate) - (shape + len(y) / 2) * jnp.log(rate + misfit / 2) + gammas


def measure_gradients():
    """The error is the largest, over the arrays of the data and 10 seeds, of |error| / |gradient|."""
    print_header("Regression", "Call", "Worst error (0.01)", "Value, s", "Gradient, s", "Ratio (3)")
    for dim, row_count in (4, 100), (20, 1000):
        model = problems.linear_regression(dim, row_count).model

        def estimate_log_z(data, key=KEY, model=model, **options):
            return bj.evidence(key, model.with_data(data), **options).log_z

        forced = functools.partial(estimate_log_z, method="importance_sampling")
        calls = {
            "grad": (estimate_log_z, jax.grad(estimate_log_z)),
            "jit(grad)": (jax.jit(forced), jax.jit(jax.grad(forced))),
        }
        with jax.enable_x64(True):
            exact = jax.grad(compute_conjugate_log_z)(model.data)
            for name, (value, gradient) in calls.items():
                estimates = [gradient(model.data, jax.random.key(seed)) for seed in range(10)]
                error = max(
                    float(jnp.linalg.norm(g[k] - exact[k]) / jnp.linalg.norm(exact[k]))
                    for g in estimates
                    for k in exact
                )
                times = [
                    measure_median_seconds(lambda f=f, model=model: f(model.data, KEY), 9)
                    for f in (value, gradient)
                ]
                print_row(f"d = {dim}, n = {row_count}", name, error, *times, times[1] / times[0])


if __name__ == "__main__":
    benchmarks = {
        "rate": rate,
        "peers": compare_with_peers,
        "scale": measure_scaling,
        "gradients": measure_gradients,
    }
    if sys.argv[1:2] == ["--size"]:
        measure_size(sys.argv[2], int(sys.argv[3]))
    else:
        for name in sys.argv[1:] or ("peers", "scale", "gradients"):
            benchmarks[name]()
