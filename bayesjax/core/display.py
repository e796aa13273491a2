"""The table that displays every result, as text or as HTML."""

import abc
import html
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bayesjax.core.status import Status
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import Integer, Real

MAX_ROWS = 20


class Table(NamedTuple):
    """Cells and notes, as plain text. The first column is aligned left and the others right."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def format_text(self) -> str:
        """Return the table in aligned columns."""
        cells = [list(map(str, row)) for row in (self.header, *self.rows[:MAX_ROWS])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                [
                    row[0].ljust(widths[0]),
                    *(cell.rjust(n) for cell, n in zip(row[1:], widths[1:], strict=True)),
                ]
            )
            for row in cells
        ]
        return "\n".join(line.rstrip() for line in (self.title, *lines, *self._list_footer_lines()) if line)

    def format_html(self) -> str:
        """Return a table element, with all text escaped."""

        def format_row(cells: Sequence[object], tag: str) -> str:
            alignments = ["left"] + ["right"] * (len(cells) - 1)
            parts = (
                f'<{tag} style="text-align:{alignment}">{html.escape(str(cell))}</{tag}>'
                for cell, alignment in zip(cells, alignments, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        title = f"<p><b>{html.escape(self.title)}</b></p>" if self.title else ""
        body = "".join(format_row(cells, "td") for cells in self.rows[:MAX_ROWS])
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._list_footer_lines())
        table = f"<table><thead>{format_row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        # Notebooks would read a pair of dollar signs in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{notes}</div>'

    def _list_footer_lines(self) -> list[str]:
        omitted_count = len(self.rows) - MAX_ROWS
        return [f"and {omitted_count} more"] * (omitted_count > 0) + [note for note in self.notes if note]


class Displayed(abc.ABC):
    """A result that prints as a `Table`, unless its values are traced."""

    @abc.abstractmethod
    def _table(self) -> Table: ...

    def _has_values(self) -> bool:
        abstract_types = jax.core.Tracer | jax.ShapeDtypeStruct
        fields = (jax.tree.leaves(value, lambda node: type(node) is dict) for value in vars(self).values())
        return (
            not any(isinstance(leaf, abstract_types) for leaves in fields for leaf in leaves)
            and not is_tracing()
        )

    def __repr__(self) -> str:
        return self._table().format_text() if self._has_values() else f"{type(self).__name__}(traced)"

    def _repr_html_(self) -> str | None:
        return self._table().format_html() if self._has_values() else None


def format_estimate(value: Real, stderr: Real) -> str:
    """Format `value` and `stderr` to two significant digits of `stderr`, which is omitted below 1e-8."""
    value, stderr = float(value), float(stderr)
    if not np.isfinite(value + stderr) or stderr < 1e-8:
        return f"{value:.4f}"
    digit_count = int(np.clip(1 - np.floor(np.log10(stderr)), 0, 6))
    return f"{value:.{digit_count}f} ± {stderr:.{digit_count}f}"


def format_probability(value: Real, stderr: Real) -> str:
    """Like `format_estimate`, with a small probability in scientific notation."""
    return f"{float(value):.2g}" if value < 1e-4 else format_estimate(value, stderr)


def collect_advice(status: Integer) -> list[str]:
    """Return the cause and the next step for each distinct status that is not OK."""
    return [f"{Status(code).name}: {Status(code).advice}" for code in np.setdiff1d(status, [Status.OK])]
