"""Optional dependencies, imported on first use."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

# An object of an optional package, whose types are unavailable when it is not installed.
type ExternalObject = Any

_EXTRA_BY_PACKAGE = {
    "arviz": "arviz",
    "formulaic": "formula",
    "matplotlib": "plot",
    "pandas": "formula",
    "pymc": "pymc",
    "xarray": "arviz",
}


def import_optional(name: str) -> ModuleType:
    """Import a module, or raise `ModuleNotFoundError` with the command that installs it."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}. Run `pip install {package}`, or in a checkout of bayesjax, "
            f"`pip install '.[{_EXTRA_BY_PACKAGE[package]}]'`.",
            name=package,
        ) from None


def build_data_tree(groups: Mapping[str, ExternalObject]) -> ExternalObject:
    """Convert datasets by group name to the `xarray.DataTree` that ArviZ takes."""
    return import_optional("xarray").DataTree.from_dict(groups)
