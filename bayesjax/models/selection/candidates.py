"""Which columns are always in the model, and which are included together."""

import numbers
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from bayesjax.core.labeled_inputs import UserInput, align_axis, get_column_names, get_labels, read_column


class Candidates(NamedTuple):
    """The names of all columns, the forced ones, the columns of each candidate, and a frame's labels."""

    names: tuple[Hashable, ...]
    forced: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    column_labels: tuple[Hashable, ...] | None = None

    def expand_to_columns(self, by_group: np.ndarray, forced_value: int) -> np.ndarray:
        """Expand the last axis from candidates to columns."""
        expanded = np.full((*by_group.shape[:-1], len(self.names)), forced_value, by_group.dtype)
        columns = [column for group in self.groups for column in group]
        expanded[..., columns] = np.repeat(by_group, [len(group) for group in self.groups], axis=-1)
        return expanded


def parse_candidates(X: UserInput, matrix: np.ndarray, forced: UserInput, groups: UserInput) -> Candidates:
    """Read the `forced` and `groups` arguments. A column is given by its index or, in a frame, by name."""
    column_count, column_labels = matrix.shape[1], get_column_names(X)
    names = (
        column_labels
        if column_labels and len(set(column_labels)) == column_count
        else tuple(range(column_count))
    )
    labels: list[UserInput] = [("column", column) for column in range(column_count)]
    if isinstance(groups, Mapping):
        for label, members in groups.items():
            for column in _find_column_indices(members, names, f"groups[{label!r}]"):
                if labels[column][0] == "group":
                    raise ValueError(f"groups has column {names[column]!r} in two groups")
                labels[column] = ("group", label)
    elif groups is not None:
        if np.shape(groups) != (column_count,):
            raise ValueError(
                f"groups must be a dict of columns, or one label for each of {column_count} columns"
            )
        labels = read_column(align_axis(groups, 0, column_labels, "groups", "X")).tolist()
        if missing := [
            name for name, label in zip(names, labels, strict=True) if label is None or label != label
        ]:
            raise ValueError(f"groups has no label for the columns {missing}")
    forced_labels = {labels[column] for column in _find_column_indices(forced, names, "forced")}
    by_label: dict[Hashable, list[int]] = {}
    for column, label in enumerate(labels):
        by_label.setdefault(label, []).append(column)
    selectable_groups = tuple(tuple(group) for label, group in by_label.items() if label not in forced_labels)
    if not selectable_groups:
        raise ValueError("forced covers every column of X, which leaves nothing to select")
    is_constant = np.ptp(matrix, axis=0) <= 4 * np.finfo(float).eps * np.abs(matrix[0])
    for group in selectable_groups:
        if all(is_constant[column] for column in group):
            raise ValueError(
                f"column {names[group[0]]!r} of X is constant; drop it, as an intercept is added"
            )
    return Candidates(
        names,
        tuple(column for column in range(column_count) if labels[column] in forced_labels),
        selectable_groups,
        column_labels,
    )


def _find_column_indices(members: UserInput, names: tuple[Hashable, ...], argument: str) -> list[int]:
    if members is None:
        return []
    if isinstance(members, slice):
        return list(range(len(names))[members])
    if get_labels(members) and read_column(members).dtype == bool:
        members = read_column(align_axis(members, 0, names, argument, "X"))
    members = [members] if isinstance(members, str | numbers.Number) else list(members)
    if members and all(isinstance(member, bool | np.bool_) for member in members):
        if len(members) != len(names):
            raise ValueError(
                f"{argument} is a mask of {len(members)} entries, but X has {len(names)} columns"
            )
        return np.flatnonzero(members).tolist()
    indices_by_label: dict[Hashable, int] = {index: index for index in range(len(names))}
    indices_by_label |= {name: index for index, name in enumerate(names)}
    if unknown := [member for member in members if member not in indices_by_label]:
        raise ValueError(f"{argument} names {unknown}, which X does not have")
    return [indices_by_label[member] for member in members]
