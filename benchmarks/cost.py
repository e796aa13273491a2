"""Cost (RMSE squared times warm seconds) of the default call, beside its peers in the same run.

python -m benchmarks.cost [--seeds 20] [--only REGEX]
"""

import argparse
import dataclasses
import json
import re
import tempfile
from pathlib import Path

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import bayesjax as bj
from bayesjax.engine.chains import run_chain
from benchmarks import hard_problems, problems
from benchmarks.harness import compute_score, print_header, print_row, run_r, score, time_call

PIMA_CSV = Path(bj.__file__).parent / "data" / "pima.csv"


@jax.jit
def blackjax_nuts(key, model):
    """Four chains of 1,000 draws after 1,000 of warm-up."""

    def chain(key):
        start_key, warmup_key, key = jax.random.split(key, 3)
        warmup = blackjax.window_adaptation(
            blackjax.nuts, model.log_density, adaptation_info_fn=lambda *_: None
        )
        (state, tuned), _ = warmup.run(warmup_key, 0.1 * jax.random.normal(start_key, (model.dim,)))
        return run_chain(key, blackjax.nuts(model.log_density, **tuned).step, state, 1000)[1].position

    return jax.vmap(chain)(jax.random.split(key, 4))


@jax.jit
def blackjax_smc(key, model):
    """Adaptive tempering of 2,000 particles with HMC moves, for a model with the N(0, 100 I) prior."""
    parameters = {"step_size": 0.4, "inverse_mass_matrix": jnp.ones(model.dim), "num_integration_steps": 5}
    smc = blackjax.adaptive_tempered_smc(
        model.free_log_prior,
        lambda x: model.log_density(x) - model.free_log_prior(x),
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        blackjax.smc.extend_params(parameters),
        blackjax.smc.resampling.systematic,
        target_ess=0.8,
        num_mcmc_steps=2,
    )

    def step(carry):
        key, own = jax.random.split(carry[0])
        state, info = smc.step(own, carry[1])
        return key, state, carry[2] + info.log_likelihood_increment

    key, start_key = jax.random.split(key)
    start = smc.init(10 * jax.random.normal(start_key, (2000, model.dim)))
    return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, step, (key, start, 0.0))[2]


def nuts_runs(model, num_seeds):
    with jax.enable_x64(True):
        blackjax_nuts(jax.random.key(num_seeds), model)
        runs = [time_call(blackjax_nuts, jax.random.key(seed), model) for seed in range(num_seeds)]
        return [np.asarray(draws) for draws, _ in runs], np.array([seconds for _, seconds in runs])


def r_bridge(draws, data, r_model, method):
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "data.json").write_text(
            json.dumps({name: np.asarray(x).tolist() for name, x in data.items()})
        )
        for index, run in enumerate(draws):
            np.savetxt(f"{directory}/draws-{index:03}.csv", run.reshape(-1, run.shape[-1]), delimiter=",")
        result = run_r("bridge.R", directory, r_model, method)
    return result["values"], np.array(result["seconds"])


def non_centred_turtles():
    """The form that suits NUTS."""
    model = hard_problems.turtles().model

    def log_prior(params, data):
        return model.log_prior(params | {"variance": 1.0}, data) + 2 * (
            np.log(2) - jnp.log1p(params["variance"])
        )

    def log_likelihood(params, data):
        return model.log_likelihood(params | {"b": params["b"] * jnp.sqrt(params["variance"])}, data)

    return dataclasses.replace(model, log_prior=log_prior, log_likelihood=log_likelihood)


def report(name, ours, peers, target):
    peer_name, peer = min(peers.items(), key=lambda item: item[1].cost)
    print_row(name, *ours, ours.cost, peer_name, *peer, peer.cost, round(peer.cost / ours.cost), target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    seeds = options.seeds
    cases = [
        ("linear d=3", problems.linear_regression(3, 100), "linear", None, 100),
        ("linear d=50", problems.linear_regression(50, 200), "linear", None, 100),
        ("Pima", problems.pima(), "logistic", None, 100),
        ("eight schools", hard_problems.eight_schools(False), "schools", ("y", "sigma"), 10),
        ("turtles", hard_problems.turtles(), "turtles", ("survived", "weight", "clutch"), 10),
        ("two modes", hard_problems.two_modes(), None, None, 10),
    ]
    print_header("Problem", "RMSE", "s", "Cost", "Best peer", "RMSE", "s", "Cost", "Ratio", "Target")
    for name, (model, truth, _), r_model, columns, target in cases:
        if not re.search(options.only, name):
            continue
        ours = score(lambda key, model=model: bj.evidence(key, model).log_z, truth, seeds)
        if r_model is None:
            with jax.enable_x64(True):
                peer = score(lambda key, model=model: blackjax_smc(key, model), truth, seeds)
            report(name, ours, {"blackjax SMC": peer}, target)
            continue
        data = dict(zip(columns, model.data, strict=True)) if columns else model.data
        draws, sampling = nuts_runs(non_centred_turtles() if name == "turtles" else model, seeds)
        bridges = {method: r_bridge(draws, data, r_model, method) for method in ("warp3", "normal")}
        peers = {
            f"NUTS + R bridge ({method})": compute_score(values, seconds + sampling, truth)
            for method, (values, seconds) in bridges.items()
        }
        if name == "Pima":
            peers["MCMClogit + R bridge"] = compute_score(
                **run_r("mcmclogit.R", PIMA_CSV, seeds), truth=truth
            )
        report(name, ours, peers, target)

        if name == "Pima":
            runs = [
                time_call(
                    lambda seed=seed, model=model, run=run: (
                        bj.evidence(jax.random.key(seed), model, draws={"beta": run}).log_z
                    )
                )
                for seed, run in enumerate([draws[0], *draws])
            ][1:]
            peers = {
                f"R bridge ({method})": compute_score(*result, truth) for method, result in bridges.items()
            }
            report("Pima, given 4,000 draws", compute_score(*zip(*runs, strict=True), truth), peers, 10)


if __name__ == "__main__":
    main()
