"""The files of a checkpoint directory. docs/batches.md specifies formats 1 and 2.

A chunk is a zip of plain NumPy arrays that describes itself, so no other file can be lost. It is written
under a unique name, synced, and then renamed. Its final name is a digest of what determines its results, so
concurrent writers replace a file only by an equivalent one.
"""

import contextlib
import hashlib
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesjax.batch.records import Record, split_rows
from bayesjax.core.status import Status

FORMAT = 2
# The most evaluations in one iteration of importance sampling, in the release that wrote format 1.
_FORMAT_1_MAX_ITERATION_SIZE = 2**15


class Identity(NamedTuple):
    """The arguments that a run must share with a checkpoint. Changing how one is made needs a new format.

    `plan` is empty for a call without one, and for a file that lacks the field.
    """

    key: tuple[int, ...]
    tol: float
    data: str
    parameters: str
    plan: str


class Chunk(NamedTuple):
    """The results for some data sets, with what identifies the model that gave them.

    Attributes:
        identity: The other arguments of the run.
        fingerprint: That of the model's traced functions; empty in format 1.
        indices: The data sets.
        rows: The fields of `Record` for each.
        method_names: What `Record.method` indexes.
        max_evaluations: The budget of each; in format 1, an upper bound.
        points: Test points for each, in unconstrained coordinates; None in format 1.
        densities: The log prior and the log joint density at `points`, or at the fixed points of format 1.
    """

    identity: Identity
    fingerprint: str
    indices: np.ndarray
    rows: np.ndarray
    method_names: tuple[str, ...]
    max_evaluations: np.ndarray
    points: np.ndarray | None
    densities: np.ndarray


class CheckpointDirectory:
    """A directory of chunks. Files with other names are ignored."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a directory; got {path!r}")
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a directory, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)

    def read_chunks(self) -> Iterator[Chunk]:
        """Yield each chunk that is not damaged."""
        for path in sorted(self.path.glob("chunk-*.npz")):
            if (fields := _read_fields(path)) is None:
                continue
            if fields["format"] not in (1, FORMAT):
                raise ValueError(
                    f"{path} has format {fields['format']}; upgrade bayesjax, which reads up to {FORMAT}"
                )
            try:
                chunk = _parse_chunk(fields)
            except KeyError:
                continue
            yield chunk

    def write_chunk(self, chunk: Chunk) -> None:
        """Write one chunk atomically."""
        record = split_rows(chunk.rows)
        record = record._replace(
            status=record.status.astype("int32"),
            method=np.array(chunk.method_names)[record.method.astype(int)],
        )
        fields = chunk._asdict() | chunk.identity._asdict() | record._asdict()
        del fields["identity"], fields["rows"], fields["method_names"]
        fields["key"] = np.array(chunk.identity.key, np.uint32)
        inputs = (chunk.identity, chunk.fingerprint, chunk.indices.tolist(), chunk.max_evaluations.tolist())
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        path = self.path / f"chunk-{chunk.indices[0]:010}-{chunk.indices[-1] + 1:010}-{digest}.npz"
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            with temporary_path.open("xb") as file:
                np.savez(file, format=FORMAT, **fields)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        except OSError as error:
            message = (
                f"{error.strerror}: cannot write the checkpoint in {self.path}. The chunks already there "
                "are intact; correct the cause and repeat the call to continue from them"
            )
            raise OSError(error.errno, message) from error
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink()


def _read_fields(path: Path) -> dict[str, np.ndarray] | None:
    """Return None if the file is damaged, which the zip's checksums reveal."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None or "format.npy" not in archive.namelist():
                    return None
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
        except zipfile.BadZipFile, ValueError, EOFError, OSError, RuntimeError:
            return None


def _parse_chunk(fields: dict[str, np.ndarray]) -> Chunk:
    strings = (str(value) for value in (fields["data"], fields["parameters"], fields.get("plan", "")))
    identity = Identity(tuple(fields["key"].tolist()), float(fields["tol"]), *strings)
    record = Record(*(fields[name] for name in Record._fields))
    unique_names, method_indices = np.unique(record.method, return_inverse=True)
    rows, names = np.column_stack(record._replace(method=method_indices)), tuple(unique_names.tolist())
    if fields["format"] == 1:
        indices, budgets = fields["start"] + np.arange(len(rows)), _bound_max_evaluations(record)
        return Chunk(identity, "", indices, rows, names, budgets, None, fields["densities"])
    arrays = (fields[name] for name in ("max_evaluations", "points", "densities"))
    return Chunk(identity, str(fields["fingerprint"]), fields["indices"], rows, names, *arrays)


def _bound_max_evaluations(record: Record[np.ndarray]) -> np.ndarray:
    """Format 1 has no budget, but a run that exhausted it had less than one iteration left.

    The release that wrote it counted searches in neither `evaluations` nor the budget, so the two compare.
    """
    max_size = np.where(record.method == "importance_sampling", _FORMAT_1_MAX_ITERATION_SIZE, np.inf)
    bounds = record.evaluations + np.minimum(record.evaluations, max_size) - 1
    # A failure may have come long before the budget was exhausted, whereas IMPRECISE cannot.
    is_imprecise = record.status == Status.IMPRECISE
    return np.where(is_imprecise, bounds, np.maximum(bounds, bounds.max(initial=0, where=is_imprecise)))
