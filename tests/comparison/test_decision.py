import pandas as pd
import polars as pl
import pytest
import xarray as xr

import bayesjax as bj

PROBABILITIES = {"a": 0.5, "b": 0.3, "c": 0.2}


def test_zero_one_loss_selects_most_probable_model():
    assert bj.decide(PROBABILITIES) == ("a", pytest.approx({"a": 0.5, "b": 0.7, "c": 0.8}))


def test_every_loss_format_gives_same_decision():
    matrix = [[0, 1, 9], [1, 0, 1], [4, 1, 0]]
    frame = pd.DataFrame(matrix, list("abc"), list("abc"))
    for loss in (
        matrix,
        frame[list("cab")],
        frame.to_dict("index"),
        {choice: row[::-1] for choice, row in frame.iterrows()},
        [row[::-1] for _, row in frame.iterrows()],
        xr.DataArray(frame[list("cab")]),
        pl.DataFrame(frame[list("cab")].reset_index().to_dict("list")),
        lambda choice, model: frame.loc[choice, model],
    ):
        assert bj.decide(PROBABILITIES, loss) == ("b", pytest.approx({"a": 2.1, "b": 0.7, "c": 2.3}))


def test_decide_accepts_series_source():
    assert bj.decide(pd.Series(PROBABILITIES)[::-1]).choice == "a"


def test_decide_accepts_choices_that_are_not_models():
    assert bj.decide(PROBABILITIES, {"act": [0, 5, 5], "wait": [2, 2, 2]}).choice == "wait"


@pytest.mark.parametrize(
    ("source", "loss", "message"),
    [
        (PROBABILITIES, [[0, 1], [1, 0]], r"shape \(3, 3\)"),
        (PROBABILITIES, {"a": {"a": 0, "b": 1, "d": 1}}, "must name exactly"),
        ({"a": 0.5, "b": 0.3}, [[0, 1], [1, 0]], "sum to 0.8"),
        ({"a": -0.5, "b": 0.3}, None, "model 'a' must lie"),
        ([0.5, 0.5], None, "by name"),
    ],
)
def test_decide_rejects_invalid_input(source, loss, message):
    with pytest.raises(ValueError, match=message):
        bj.decide(source, loss)
