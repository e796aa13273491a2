"""Names for the axes of parameters, and for the positions along them."""

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from bayesjax.core.extras import ExternalObject

# By parameter, a name or a sequence of names; by axis, any sequence, array or index of labels.
type LabelsByName = Mapping[str, ExternalObject]


class Labels(NamedTuple):
    """ArviZ's `dims` and `coords`, in a form that can be hashed."""

    dims: tuple[tuple[str, tuple[str | None, ...]], ...] = ()
    coords: tuple[tuple[str, tuple[Hashable, ...]], ...] = ()

    @staticmethod
    def from_mappings(
        dims: LabelsByName | None, coords: LabelsByName | None, shapes: Mapping[str, tuple[int, ...]]
    ) -> Labels:
        """Check a user's labels against the parameters' shapes."""
        axes_by_name = {
            name: (axes,) if isinstance(axes, str) else tuple(axes) for name, axes in (dims or {}).items()
        }
        labels_by_axis = {
            axis: tuple(
                items.tolist() if isinstance(items, np.ndarray) and items.dtype.kind != "M" else items
            )
            for axis, items in (coords or {}).items()
        }
        for name, axes in axes_by_name.items():
            if name not in shapes or len(axes) != len(shapes[name]):
                raise ValueError(
                    f"dims[{name!r}] must name each axis of a parameter; the shapes are {shapes}"
                )
            for axis, size in zip(axes, shapes[name], strict=True):
                if len(labels_by_axis.get(axis, range(size))) != size:
                    raise ValueError(
                        f"coords[{axis!r}] has {len(labels_by_axis[axis])} labels, but {name!r} has {size}"
                    )
        return Labels(tuple(axes_by_name.items()), tuple(labels_by_axis.items()))

    def get_axes(self, name: str, shape: tuple[int, ...]) -> dict[str, list[Hashable]]:
        """Return the labels along each axis of one parameter, by the axis's name."""
        declared_axes, coords = dict(self.dims).get(name, (None,) * len(shape)), dict(self.coords)
        names = [
            axis if axis and axis not in declared_axes[:index] else f"{name}_dim_{index}"
            for index, axis in enumerate(declared_axes)
        ]
        return {axis: list(coords.get(axis, range(size))) for axis, size in zip(names, shape, strict=True)}

    def entries(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Return a name for each entry of one parameter, such as ``beta[age]``."""
        if not shape:
            return [name]
        return [
            f"{name}[{', '.join(map(str, labels))}]"
            for labels in itertools.product(*self.get_axes(name, shape).values())
        ]


def build_coefficient_labels(names: tuple[Hashable, ...] | None) -> dict[str, ExternalObject]:
    """Return the `dims` and `coords` of a `Model` whose parameter "beta" has these `names`, if any."""
    if names is None:
        return {}
    # xarray cannot hold the (class, column) pairs of a multinomial model as coordinates.
    coords = [", ".join(map(str, name)) if isinstance(name, tuple) else name for name in names]
    return {"dims": {"beta": ("column",)}, "coords": {"column": coords}}
