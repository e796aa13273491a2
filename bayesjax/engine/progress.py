"""A progress bar for long runs outside a trace. It is silent without a terminal or a notebook."""

import contextlib
import contextvars
import dataclasses
import sys
import time
from collections.abc import Iterator

lazy from tqdm import tqdm

from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import Real

DELAY_SECONDS = 3.0


@dataclasses.dataclass
class _Run:
    start_time: float
    unit: str
    total: int | None
    completed: float = 0
    method_name: str = ""
    bar: "tqdm | None" = None  # noqa: UP037


_current: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def show_progress(enabled: bool, unit: str = "evaluations", total: int | None = None) -> Iterator[None]:
    """Show the reports made inside this block, once it has run for `DELAY_SECONDS`."""
    has_display = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    run = _Run(time.monotonic(), unit, total) if enabled and has_display and not is_tracing() else None
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)
        if run and run.bar is not None:
            run.bar.close()


def set_method_name(name: str) -> None:
    """Name the method that the next reports belong to."""
    if run := _current.get():
        run.method_name = name
        report_progress(0)


def report_progress(count: Real, stderr: Real | None = None) -> None:
    """Count completed work, with the standard error so far."""
    run = _current.get()
    if run is None or is_tracing():
        return
    run.completed += float(count)
    if time.monotonic() - run.start_time < DELAY_SECONDS:
        return
    if run.bar is None:
        # The widget of tqdm.auto needs ipywidgets, and warns in every notebook without it.
        run.bar = tqdm(
            total=run.total, initial=run.completed, unit=f" {run.unit}", unit_scale=True, leave=False
        )
    if stderr is not None and stderr > 0:
        run.bar.set_postfix_str(f"stderr {float(stderr):.2g}", refresh=False)
    run.bar.set_description_str(run.method_name, refresh=run.method_name != run.bar.desc)
    run.bar.update(run.completed - run.bar.n)
