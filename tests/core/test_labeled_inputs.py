import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import bayesjax as bj
from bayesjax.core.inputs import as_array, as_data
from bayesjax.core.labeled_inputs import align_arguments, align_rows, select_columns, to_pandas_frame

FRAME = pd.DataFrame({"age": [1.0, 2.0, 3.0], "dose": [4.0, 5.0, 6.0]}, ["a", "b", "c"])
SHUFFLED = pd.Series({"c": 30, "a": 10, "b": 20})


@pytest.mark.parametrize(
    "y", [SHUFFLED, SHUFFLED.to_frame(), SHUFFLED.to_dict(), xr.DataArray(SHUFFLED), {"y": SHUFFLED}]
)
def test_align_rows_follows_first_index(y):
    assert as_array(align_rows(X=FRAME, y=y, lower=0.0, upper=None)[1], "y").ravel().tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": FRAME, "y": SHUFFLED.rename({"c": "d"})}, r"only X has \['c'\]; only y has \['d'\]"),
        ({"X": FRAME.set_axis(list("aab")), "y": SHUFFLED.set_axis(list("aba"))}, r"\['a'\] are repeated"),
        ({"X": FRAME, "y": SHUFFLED, "lower": [1, 2, 3]}, "lower has no labels"),
    ],
)
def test_align_rows_rejects_ambiguous_labels(arguments, message):
    with pytest.raises(ValueError, match=message):
        align_rows(**arguments)


def test_identical_duplicate_labels_match_by_position():
    y = SHUFFLED.set_axis(list("aab"))
    assert align_rows(X=FRAME.set_axis(list("aab")), y=y)[1] is y


def test_align_arguments_orders_both_axes_of_a_matrix():
    cov = pd.DataFrame([[0.5, 1.0], [2.0, 0.5]], ["u", "v"], ["v", "u"])
    aligned, mean, _ = align_arguments(
        {"cov": cov, "mean": {"v": 2, "u": 1}, "lower": [0, 0]}, {"cov": (0, 1)}
    )
    assert aligned.to_numpy().tolist() == [[1, 0.5], [0.5, 2]] and as_array(mean, "mean").tolist() == [1, 2]


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, dict])
def test_select_columns_matches_names_and_drops_others(container):
    new = container({"note": ["x"], "dose": [2.0], "age": [1]})
    assert as_array(select_columns(new, ("age", "dose"), "X_new"), "X_new").tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"X_new lacks the columns \['sex'\]"):
        select_columns(new, ("age", "sex"), "X_new")


def test_as_data_aligns_equal_label_sets_only():
    lagged = SHUFFLED.set_axis(["b", "c", "d"])
    data = as_data({"A": SHUFFLED, "X": FRAME, "mean": pd.Series({"dose": 2, "age": 1}), "lagged": lagged})
    assert data["A"].tolist() == [10, 20, 30] and data["mean"].tolist() == [1, 2]
    assert data["lagged"].tolist() == [30, 10, 20] and np.array_equal(data["X"], FRAME)
    with pytest.raises(ValueError, match=r"data\[2\] has no labels"):
        as_data((FRAME, SHUFFLED, np.arange(3)))
    square = pd.DataFrame([[1, 2], [3, 4]], [1, 0])
    assert as_data(square).tolist() == [[1, 2], [3, 4]]


def test_as_data_rejects_different_subsets_of_the_same_rows():
    column = pd.Series(np.arange(6))
    with pytest.raises(ValueError, match=r"only data\[0\] has \[4\]; only data\[1\] has \[1\]"):
        as_data((column.drop(1), column.drop(4)))


def test_xarray_dims_and_lists_of_series_are_aligned():
    square = xr.DataArray([[1, 2], [3, 4]], dims=("site", "time"))
    data = as_data(xr.Dataset({"x": square, "y": square.T}))
    assert data["x"].tolist() == data["y"].tolist() == [[1, 2], [3, 4]]
    assert as_array([SHUFFLED.sort_index(), SHUFFLED], "rows").tolist() == [[10, 20, 30]] * 2


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([1, 200], dtype="UInt8"), np.array([1, 200])),
        (pd.Series([True, False], dtype="boolean"), np.array([True, False])),
        (pd.Series([3, 1], dtype="category"), np.array([3, 1])),
        (pd.Series([3, 1], dtype=object), np.array([3, 1])),
        (pd.Series([Decimal("0.5"), 2]), np.array([0.5, 2])),
        (pd.Series(["0.5", "2"]), np.array([0.5, 2])),
        (pl.Series([Decimal("0.5"), Decimal(2)]), np.array([0.5, 2])),
        (pl.Series([1, 2], dtype=pl.Int128), np.array([1, 2])),
        (np.array([2**63, 1], np.uint64), np.array([2.0**63, 1])),
        ([2**70, 1], np.array([2.0**70, 1])),
    ],
)
def test_as_array_converts_dtypes(column, expected):
    np.testing.assert_array_equal(as_array(column, "y"), expected, strict=True)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, None], dtype="Int64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([1.0, np.nan]),
        pd.Series(["low", "high"]),
        pd.Series(["1", "2"], dtype="category"),
        pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01"], utc=True)),
        pl.Series([1, None]),
        pl.Series(["low", "high"], dtype=pl.Categorical),
    ],
)
def test_errors_name_argument_and_column(column):
    frame = (pd if isinstance(column, pd.Series) else pl).DataFrame({"age": [1.0, 2.0], "dose": column})
    with pytest.raises(ValueError, match="X column 'dose'"):
        as_array(frame, "X")


def test_to_pandas_frame_converts_polars_and_aligns_dicts():
    levels = pl.Series(["low", "high"], dtype=pl.Enum(["low", "mid", "high"]))
    columns = {
        "level": levels,
        "text": ["a", None],
        "count": [1, None],
        "price": [Decimal("0.5"), Decimal(2)],
    }
    for frame in map(to_pandas_frame, (pl.DataFrame(columns), columns)):
        assert frame["level"].cat.categories.tolist() == ["low", "mid", "high"]
        assert frame.isna().sum().tolist() == [0, 1, 1, 0] and frame["price"].dtype == float
    assert to_pandas_frame({"age": FRAME["age"], "y": SHUFFLED, "one": 1})["y"].tolist() == [10, 20, 30]


def test_as_data_copies_small_arrays_but_not_memory_maps(tmp_path):
    small, mapped = np.zeros(3), np.memmap(tmp_path / "data", float, "w+", shape=3)
    copies = as_data((small, mapped[1:]))
    assert not np.shares_memory(copies[0], small) and np.shares_memory(copies[1], mapped)


def test_plain_arrays_import_no_frame_library():
    code = (
        "import sys; from bayesjax.core.inputs import as_data; as_data({'y': [1, 2**70]});"
        "assert not {'pandas', 'polars', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_model_aligns_data_with_coords_and_with_earlier_columns():
    def build_model(**labels):
        return bj.Model({"b": bj.real(2)}, lambda p, d: 0.0, lambda p, d: 0.0, {"X": FRAME}, **labels)

    swapped = FRAME[["dose", "age"]]
    assert np.array_equal(build_model().tempered(0.5).with_data({"X": swapped}).data["X"], FRAME)
    assert np.array_equal(
        build_model(dims={"b": "term"}, coords={"term": ["dose", "age"]}).data["X"], swapped
    )
