"""Effective posterior draws per second in a probit, against MCMCpack and blackjax's NUTS.

Usage: python -m benchmarks.sun_draws [pima | wide]. Times run from the data to the draws, warm-up included
and compilation not. The effective size is the smallest over the coefficients.
"""

import sys
import tempfile
import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import bayesjax as bj
from bayesjax.gaussian.chain import choose_chain_count
from bayesjax.numerics.normal import log_ndtr
from bayesjax.samplers.diagnostics import effective_sample_size
from benchmarks import sun_problems as problems
from benchmarks.harness import print_header, print_row, run_r, time_call

WARM_UP, NUTS_DRAWS = 25, 25


def compute_min_ess(draws):
    return min(float(jnp.min(effective_sample_size(jnp.asarray(draws)[None]))), len(draws))


def report_rate(name, draws, seconds, first_call="-", size=None):
    size = size or compute_min_ess(draws)
    print_row(name, len(draws), round(size), seconds, round(size / seconds, 1), first_call)
    return size / seconds


def time_conjugate_draws(X, y, sd, num_draws):
    def draw(seed):
        return bj.sun.probit(X, y, prior=bj.sun.normal(0.0, sd)).sample(jax.random.key(seed), num_draws)

    _, first_call = time_call(draw, 5)
    seconds = np.median([time_call(draw, seed)[1] for seed in range(5)])
    draws, chain_count = draw(0), choose_chain_count(num_draws)
    values = draws.values
    if not draws.exact:
        # Draws come a step at a time across the chains. Lay each chain out in order, so that repeats count.
        values = values[np.argsort(np.arange(num_draws) % chain_count, stable=True)]
    return report_rate(f"bayesjax ({'exact' if draws.exact else 'chains'})", values, seconds, first_call)


def print_ratio(ratio, target):
    print(f"\nRatio {ratio:.3g}; the target of {target} is {'met' if ratio >= target else 'MISSED'}.")


def print_rate_header(title):
    print_header(title, "Draws", "Effective", "s", "Effective per second", "First call, s")


def run_pima():
    X, y = problems.pima()
    print_rate_header("Pima")
    ours = time_conjugate_draws(X, y, 10.0, 10_000)
    with tempfile.NamedTemporaryFile() as data, tempfile.NamedTemporaryFile() as draws:
        np.savetxt(data.name, np.column_stack([y, X]), delimiter=",")
        seconds = run_r("probit_draws.R", data.name, 10.0, draws.name)
        print_ratio(ours / report_rate("MCMCpack", np.loadtxt(draws.name, delimiter=","), seconds), 10)


def run_nuts(key, signed, sd):
    """NUTS on the coefficients over their prior sd. That makes the identity a good mass matrix, so a short
    warm-up tunes the step alone; estimating 9,000 variances from it would only add noise."""

    def log_density(noise):
        return jnp.sum(log_ndtr(signed @ (sd * noise))) - noise @ noise / 2

    kernel, mass = blackjax.nuts.build_kernel(), jnp.ones(signed.shape[1])
    start, update, _ = blackjax.adaptation.step_size.dual_averaging_adaptation(0.8)

    def step(carry, inputs):
        (state, tuning), (key, warm) = carry, inputs
        size = jnp.exp(jnp.where(warm, tuning.log_step_size, tuning.log_step_size_avg))
        state, info = kernel(key, state, log_density, size, mass)
        tuning = jax.tree.map(
            lambda a, b: jnp.where(warm, a, b), update(tuning, info.acceptance_rate), tuning
        )
        return (state, tuning), sd * state.position

    state = blackjax.nuts.init(
        jnp.linalg.solve(signed @ signed.T, jnp.full(len(signed), 30.0)) @ signed, log_density
    )
    inputs = jax.random.split(key, WARM_UP + NUTS_DRAWS), jnp.arange(WARM_UP + NUTS_DRAWS) < WARM_UP
    return jax.lax.scan(step, (state, start(0.003)), inputs)[1][WARM_UP:]


def run_wide():
    X, y = problems.simulated(300, 9000)
    print_rate_header("300, 9000")
    ours = time_conjugate_draws(X, y, 5.0, 1000)
    with jax.enable_x64(True):
        arguments = jax.random.key(0), jnp.asarray((2.0 * y - 1)[:, None] * X), 5.0
        start = time.perf_counter()
        compiled = jax.jit(run_nuts).lower(*arguments).compile()
        compile_time = time.perf_counter() - start
        draws, seconds = time_call(compiled, *arguments)
    # NUTS is too slow here for a chain long enough to estimate its ESS. As an upper bound, every
    # iteration, warm-up included, counts as an effective draw.
    print_ratio(
        ours / report_rate("blackjax NUTS", draws, seconds, seconds + compile_time, WARM_UP + NUTS_DRAWS), 100
    )


if __name__ == "__main__":
    parts = {"pima": run_pima, "wide": run_wide}
    for part in sys.argv[1:] or parts:
        parts[part]()
