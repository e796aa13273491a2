"""Posterior draws and their diagnostics."""

from collections.abc import Mapping

import numpy as np

from bayesjax.core.display import Displayed, Table, collect_advice
from bayesjax.core.extras import ExternalObject, build_data_tree, import_optional
from bayesjax.core.inputs import copy_small_arrays
from bayesjax.core.labels import Labels
from bayesjax.core.status import Status, is_reliable
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean, Integer, PyTree

# A scalar, an array for a batch, or None, according to the sampler that made the draws.
type Diagnostic = PyTree


@frozen
class Draws(Displayed):
    """Draws with their diagnostics; a diagnostic that does not apply is None.

    Attributes:
        values: For a `Model`, a dict of constrained arrays of shape ``(chain, draw, ...)``.
        ess: The smallest effective sample size over coordinates.
        rhat: The largest split R-hat over coordinates.
        divergences: The number of divergent transitions.
        exact: Whether the draws are independent and exactly from the target.
        status: A `Status` code.
        labels: The model's names for axes and positions.

    Examples:
        >>> draws = bj.Draws({"theta": np.zeros((4, 100))})
        >>> draws["theta"].shape
        (4, 100)
    """

    values: PyTree
    ess: Diagnostic = None
    rhat: Diagnostic = None
    divergences: Diagnostic = None
    exact: Diagnostic = np.False_
    status: Integer = int(Status.OK)
    labels: Labels = static(default=Labels())

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", copy_small_arrays(self.values))
        if isinstance(self.exact, bool):
            # `~` on a Python bool is integer negation.
            object.__setattr__(self, "exact", np.bool_(self.exact))

    @property
    def reliable(self) -> Boolean:
        """Whether the draws passed their checks."""
        return is_reliable(self.status)

    def __getitem__(self, name: str) -> PyTree:
        return self.values[name]

    def chains(self) -> dict[str, np.ndarray]:
        """Arrays with the leading axes ``(chain, draw)``. A bare array of draws is one chain, named "x"."""
        if not isinstance(self.values, Mapping):
            return {"x": np.asarray(self.values)[None]}
        values = {name: np.asarray(value) for name, value in self.values.items()}
        if any(value.ndim == 1 for value in values.values()):
            values = {name: value[None] for name, value in values.items()}
        shapes = {name: value.shape[:2] for name, value in values.items()}
        if len(set(shapes.values())) != 1 or any(len(shape) < 2 or 0 in shape for shape in shapes.values()):
            raise ValueError(f"draws must share the leading axes (chain, draw); got {shapes}")
        return values

    def columns(self) -> dict[str, np.ndarray]:
        """All draws of each scalar entry, under names such as ``beta[age]``."""
        return {
            entry: column
            for name, value in self.chains().items()
            for entry, column in zip(
                self.labels.entries(name, value.shape[2:]),
                value.reshape(value.shape[0] * value.shape[1], -1).T,
                strict=True,
            )
        }

    def to_frame(self) -> ExternalObject:
        """A pandas frame of `columns`, indexed by chain and draw."""
        pandas, shape = import_optional("pandas"), next(iter(self._get_reliable_chains().values())).shape[:2]
        index = pandas.MultiIndex.from_product(list(map(range, shape)), names=["chain", "draw"])
        return pandas.DataFrame(self.columns(), index)

    def to_arviz(self) -> ExternalObject:
        """An ArviZ object with a "posterior" group."""
        return build_data_tree({"posterior": self.to_dataset()})

    def to_dataset(self) -> ExternalObject:
        """An xarray Dataset, with the model's dims and coords."""
        xarray, variables = import_optional("xarray"), {}
        for name, value in self._get_reliable_chains().items():
            axes = {"chain": range(len(value)), "draw": range(value.shape[1])}
            coords = axes | self.labels.get_axes(name, value.shape[2:])
            variables[name] = xarray.DataArray(value, coords, list(coords))
        return xarray.Dataset(variables)

    def _get_reliable_chains(self) -> dict[str, np.ndarray]:
        if not np.all(self.reliable):
            raise ValueError(
                f"the draws are not reliable; read `values` to see them. {collect_advice(self.status)[-1]}"
            )
        return self.chains()

    def _table(self) -> Table:
        if np.ndim(self.status):
            return Table(
                f"Draws for a batch of shape {np.shape(self.status)}", [""], [], collect_advice(self.status)
            )
        columns = {name: column * 1.0 for name, column in self.columns().items()}
        values = np.array(list(columns.values()))
        statistics = np.column_stack([values.mean(1), values.std(1), *np.quantile(values, [0.05, 0.95], 1)])
        rows = [(name, *(f"{x:.4g}" for x in row)) for name, row in zip(columns, statistics, strict=True)]
        title = f"{values.shape[1]} draws" + ("" if self.ess is None else f", ESS {float(self.ess):.0f}")
        return Table(title, ["", "mean", "sd", "5%", "95%"], rows, collect_advice(self.status))
