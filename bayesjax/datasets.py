"""Small published data sets. Their sources and licences are in ``data/CREDITS.md``."""

from pathlib import Path

import numpy as np

_DATA_DIRECTORY = Path(__file__).parent / "data"


def load(name: str) -> dict[str, np.ndarray]:
    """Return a bundled data set as a dict of columns.

    Args:
        name: One of coal, eight_schools, galaxy, mroz, pima, tobin, travelmode, turtles, uscrime.

    Examples:
        >>> bj.datasets.load("pima")["glu"].shape
        (532,)
    """
    names = sorted(path.stem for path in _DATA_DIRECTORY.glob("*.csv"))
    if name not in names:
        raise ValueError(f"name must be one of {', '.join(names)}; got {name!r}")
    table = np.genfromtxt(
        _DATA_DIRECTORY / f"{name}.csv",
        delimiter=",",
        names=True,
        dtype=None,
        encoding="utf-8",
        deletechars="",
    )
    return {column: table[column].copy() for column in table.dtype.names or ()}
