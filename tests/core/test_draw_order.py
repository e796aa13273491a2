"""Users' draws are put in the model's order of entries, one chain after another."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import signal

import bayesjax as bj
from bayesjax.core.chain_order import order_by_chain
from bayesjax.core.containers import read_draws_by_name
from bayesjax.core.given_draws import read_points
from bayesjax.numerics.precision import full_precision

COORDS = {"group": ["u", "v"], "term": ["age", "dose"]}
MODEL = bj.Model(
    {"b": bj.real((2, 2))}, lambda p, d: 0.0, lambda p, d: 0.0, dims={"b": list(COORDS)}, coords=COORDS
)


def simulate_chains(correlation, shape, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


CHAINS = simulate_chains(0.9, (8, 200, 2, 2))
DATASET = xr.Dataset({"b": (("chain", "draw", *COORDS), CHAINS)}, COORDS)
LABELED_DRAWS = bj.Draws({"b": CHAINS}, labels=MODEL.labels)
FRAME = LABELED_DRAWS.to_frame()


@pytest.mark.parametrize(
    "draws",
    [
        DATASET.sel(term=["dose", "age"]).transpose("term", "draw", "group", "chain"),
        DATASET["b"].sel(group=["v", "u"]),
        {"b": DATASET["b"].sel(group=["v", "u"])},
        DATASET.assign_coords(term=[0, 1]).isel(term=[1, 0]),
        DATASET.stack(sample=("draw", "chain")),
        bj.Draws(
            {"b": CHAINS[..., ::-1]},
            labels=MODEL.labels._replace(coords=(("group", ("u", "v")), ("term", ("dose", "age")))),
        ),
        FRAME.sample(frac=1, random_state=0).iloc[:, ::-1].rename(columns=lambda name: name.replace(" ", "")),
        pl.DataFrame(FRAME.reset_index().sample(frac=1, random_state=0).to_dict("list")),
        CHAINS.swapaxes(0, 1),
        {"b": CHAINS.swapaxes(0, 1).reshape(-1, 2, 2)},
        pd.DataFrame(CHAINS.swapaxes(0, 1).reshape(-1, 4), columns=FRAME.columns),
    ],
)
def test_containers_give_points_in_model_and_chain_order(draws):
    with full_precision(float64=True):
        np.testing.assert_array_equal(read_points(MODEL, draws), CHAINS.reshape(-1, 4))


@pytest.mark.parametrize(
    "draws",
    [
        DATASET.assign_coords(term=["age", "sex"]),
        FRAME.rename(columns=lambda name: name.replace("dose", "sex")),
    ],
)
def test_unknown_labels_raise(draws):
    with pytest.raises(ValueError, match=r"different labels.*sex"):
        read_draws_by_name(MODEL, draws)


@pytest.mark.parametrize("correlation", [-0.8, 0.0, 0.5, 0.99])
def test_consecutive_chains_keep_their_order(correlation):
    for seed in range(20):
        draws = simulate_chains(correlation, (4, 250, 3), seed).reshape(-1, 3)
        np.testing.assert_array_equal(order_by_chain(draws), draws)


def test_interleaved_chains_are_separated_in_a_trace():
    chains = CHAINS.astype("float32").reshape(8, 200, 4)
    actual = jax.jit(order_by_chain)(chains.swapaxes(0, 1).reshape(-1, 4))
    np.testing.assert_array_equal(actual, chains.reshape(-1, 4))
