import jax
import numpy as np
import pandas as pd
import pytest

import bayesjax as bj
from bayesjax.batch.data_sets import DataSets

RNG = np.random.default_rng(0)
X, Y, SD = RNG.normal(size=(3, 4, 2)), RNG.integers(0, 3, (3, 4)), np.array([1.0, 2.0, 3.0])
TEMPLATE = {"X": np.ones((4, 2)), "y": np.zeros(4, int), "sd": 1.0}
FRAMES = [pd.DataFrame(x, list("pqrs"), ["a", "b"]) for x in X]
SERIES = [pd.Series(y, list("pqrs")) for y in Y]


def read_data_sets(data, template=TEMPLATE):
    """Return each data set as the model receives it, or None if it has a missing value."""
    data_sets = DataSets(bj.Model({"x": bj.real()}, lambda p, d: 0.0, lambda p, d: 0.0, template), data)
    return [model and model.data for model in map(data_sets.load_model, range(data_sets.count))]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"y": pd.DataFrame(Y).astype("Int8")}, {"y": Y}),
        ({"y": pd.DataFrame(Y).astype("category")}, {"y": Y}),
        ({"y": pd.DataFrame(Y).astype(str)}, {"y": Y}),
        ({"y": Y.astype(object)}, {"y": Y}),
        ({"y": pd.Series(list(Y))}, {"y": Y}),
        ({"y": Y.astype("uint8")}, {"y": Y}),
        ({"sd": pd.Series(SD)[::-1], "y": pd.DataFrame(Y)}, {"y": Y, "sd": SD}),
        (pd.DataFrame({"sd": SD}), {"sd": SD}),
        ({"X": [FRAMES[0], FRAMES[1][["b", "a"]], FRAMES[2]]}, {"X": X}),
        ({"X": FRAMES, "y": [y[::-1] for y in SERIES]}, {"X": X, "y": Y}),
        ({"X": FRAMES[0], "y": [SERIES[0][::-1], *SERIES[1:]]}, {"X": X[[0, 0, 0]], "y": Y}),
        ({"X": FRAMES[0], "y": SERIES[0][::-1].to_frame().T}, {"X": X[:1], "y": Y[:1]}),
        ([{"X": x, "y": y[::-1]} for x, y in zip(FRAMES, SERIES, strict=True)], {"X": X, "y": Y}),
        ([{"y": Y[0]}, {"y": Y[1], "sd": 2.0}], {"y": Y[:2], "sd": SD[:2]}),
        ([pd.DataFrame({"y": y}) for y in Y], {"y": Y}),
    ],
)
def test_containers_convert_to_numeric_arrays(data, expected):
    actual = jax.tree.map(lambda *arrays: np.stack(arrays), *read_data_sets(data))
    np.testing.assert_equal({name: actual[name] for name in expected}, expected)
    assert actual["y"].dtype == np.int64


def test_frames_take_column_order_of_model():
    template, reversed_frames = TEMPLATE | {"X": FRAMES[0]}, [frame[["b", "a"]] for frame in FRAMES]
    for frames, expected in (reversed_frames, X), (reversed_frames[1], X[[1, 1, 1]]):
        data_sets = read_data_sets({"X": frames, "sd": SD}, template)
        np.testing.assert_array_equal([data["X"] for data in data_sets], expected)


def test_polars_frames_are_aligned_by_column_name():
    polars = pytest.importorskip("polars")
    frames = [polars.DataFrame({"a": x[:, 0], "b": x[:, 1]}) for x in X]
    frames[1] = frames[1].select("b", "a")
    data_sets = read_data_sets({"X": frames, "y": polars.DataFrame(Y), "sd": polars.Series([1, 2, None])})
    np.testing.assert_equal(data_sets, [{"X": X[i], "y": Y[i], "sd": SD[i]} for i in range(2)] + [None])


def test_missing_value_leaves_other_data_sets_integer():
    frame = pd.DataFrame(Y).astype("Int64")
    frame.iloc[1, 2] = pd.NA
    first, second, _ = read_data_sets({"y": frame})
    assert second is None and first["y"].dtype == np.int64
    assert read_data_sets({"y": Y + 0.5})[0]["y"].dtype == np.float64


def test_sorted_series_keep_their_row_order():
    series = [pd.Series(x[:, 0]).sort_values() for x in X]
    np.testing.assert_array_equal(read_data_sets(series, np.zeros(4)), np.sort(X[..., 0]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": pd.DataFrame(Y, list("abc")), "sd": pd.Series(SD, list("abd"))}, "different labels"),
        ({"X": X, "y": pd.DataFrame(Y), "sd": pd.Series(SD)[::-1]}, r"data\['X'\] has no labels"),
        ({"X": X[0], "y": [pd.Series(Y[0]), pd.Series(Y[1])[::-1]]}, r"data\['X'\] has no labels"),
        ({"y": pd.DataFrame(Y).assign(group="a")}, "column 'group'"),
        (pd.DataFrame({"sd": SD, "Y": SD}), "has only"),
    ],
)
def test_ambiguous_labels_raise(data, message):
    with pytest.raises(ValueError, match=message):
        read_data_sets(data)
