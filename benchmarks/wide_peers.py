"""The peers of `benchmarks.wide`. Each maps a scale to warm seconds on the same input as our row."""

import functools
import re

import numpy as np

import bayesjax as bj
from benchmarks import wide_rows as rows
from benchmarks.cost import nuts_runs, r_bridge
from benchmarks.harness import run_r_on


def time_nuts(model):
    """Only the draws, which every peer's evidence needs first."""
    return float(nuts_runs(model, 1)[1][0])


@functools.cache
def time_poisson_nuts(scale):
    return time_nuts(rows.build_poisson(scale))


@functools.cache
def time_bridge_sampling(scale):
    model = rows.build_poisson(scale)
    draws = [bj.evidence(rows.KEY, model).draws["beta"]] * 2
    return float(r_bridge(draws, dict(zip("Xy", model.data, strict=True)), "poisson", "normal")[1][-1])


def time_bms(scale):
    X, y = rows.simulate_candidates(scale)
    return run_r_on(np.column_stack([y, X]), "bms_enumeration.R", 1)["seconds"][0]


def time_mvtnorm(scale):
    return run_r_on(rows.build_box_covariance(scale), "pmvnorm.R", 2)["seconds"][-1]


# A pattern of rows, their peer, and its time. One fit's time is multiplied where a row holds several.
PEERS = [
    ("^evidence(, jit|, grad)?$|^from_|, poisson|^nuts|^chib_j|^reversible", "NUTS", time_poisson_nuts),
    ("of vmap", "NUTS, 8 fits", lambda scale: 8 * time_poisson_nuts(scale)),
    ("_batch", "NUTS, each data set", lambda scale: 128 * scale * time_poisson_nuts(1)),
    ("by dimensions", "NUTS", lambda scale: time_nuts(rows.build_poisson(10, 10 * scale))),
    ("hierarchical", "NUTS", lambda scale: time_nuts(rows.build_hierarchy(scale))),
    (", gaussian", "NUTS", lambda scale: time_nuts(rows.build_formula_model(scale, "gaussian"))),
    ("given draws|^bridge|^reciprocal|^thames", "R bridgesampling", time_bridge_sampling),
    ("selection.linear", "R BMS", time_bms),
    ("log_probability", "R mvtnorm", time_mvtnorm),
]


def time_peer(row):
    """The peer's name and its two times; None and zeros where there is none."""
    for pattern, name, seconds in PEERS:
        if re.search(pattern, row):
            return name, [seconds(1), seconds(10)]
    return None, [0, 0]
