"""The four targets of Jia and Seljak (2020): RMSE over seeds, against half of their error bar.

python -m benchmarks.hard_targets [--seeds 5] [--only REGEX] [--default]

The banana and the Cauchy start SMC from a flow, unless --default asks for the plain call on all four.
"""

import argparse
import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import bayesjax as bj
from benchmarks.harness import print_header, print_row, time_call
from benchmarks.problems import Problem, normal


def in_box(bound, dim, log_likelihood, truth):
    """A uniform prior on ``[-bound, bound]``."""
    bound = np.broadcast_to(bound, dim) * 1.0
    model = bj.Model(
        {"x": bj.interval(-bound, bound)},
        lambda p, data: -np.log(2 * bound).sum(),
        lambda p, data: log_likelihood(p["x"]),
        sample_prior=lambda key, data: {"x": jax.random.uniform(key, (dim,), minval=-bound, maxval=bound)},
    )
    return Problem(model, truth)


def funnel_likelihood(x):
    return normal(x[0]) + normal(x[1:], 0, jnp.exp(x[0] / 2)).sum()


ROTATION = stats.ortho_group.rvs(32, random_state=0)


def banana_likelihood(x):
    u, v = (ROTATION @ x).reshape(16, 2).T
    return -jnp.sum((u**2 - v) ** 2 / 0.01 + (u - 1) ** 2)


def cauchy_likelihood(x):
    return jnp.log((1 / (1 + (x - 5) ** 2) + 1 / (1 + (x + 5) ** 2)) / (2 * np.pi)).sum()


def ring_likelihood(x):
    return -jnp.sum((x**2 + jnp.roll(x, 1) ** 2 - 2) ** 2)


# Jia and Seljak (2020), Normalizing constant estimation with Gaussianized bridge sampling.
TARGETS = {
    "funnel d=16": partial(in_box, [4] + [30] * 15, 16, funnel_likelihood, -63.49467),
    "banana d=32": partial(in_box, 15, 32, banana_likelihood, -127.364),
    "cauchy d=48": partial(in_box, 100, 48, cauchy_likelihood, -254.62655),
    "ring d=64": partial(in_box, 5, 64, ring_likelihood, -114.49183),
}
PUBLISHED_ERROR = dict(zip(TARGETS, (0.017, 0.053, 0.093, 0.065), strict=True))


def from_a_flow(key, model):
    fit_key, key = jax.random.split(key)
    flow = bj.variational.fit(fit_key, model, "flow", num_steps=20_000)
    return bj.smc(key, model, start=flow, tol=0.015, max_evaluations=3e7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="")
    parser.add_argument("--default", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bj.EvidenceWarning)

    print_header("Target", "Call", "RMSE", "Aim", "Longest s", "Each run: raw error, stderr, status")
    for name, build in TARGETS.items():
        if not re.search(options.only, name):
            continue
        model, truth, _ = build()
        call = bj.evidence if options.default or name.startswith(("funnel", "ring")) else from_a_flow
        results, seconds = zip(
            *(time_call(call, jax.random.key(seed), model) for seed in range(options.seeds)), strict=True
        )
        rmse = float(np.sqrt(np.mean([(result.log_z - truth) ** 2 for result in results])))
        runs = "; ".join(f"{r.raw_log_z - truth:+.3f}, {r.stderr:.3f}, {r.status.name}" for r in results)
        print_row(name, call.__name__, rmse, PUBLISHED_ERROR[name] / 2, max(seconds), runs)


if __name__ == "__main__":
    main()
