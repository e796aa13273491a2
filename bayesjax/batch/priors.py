"""The mass of each data set's prior, which differs where the prior reads an array that varies."""

import dataclasses
import hashlib
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from bayesjax.batch.columns import fill_masked
from bayesjax.batch.data_sets import DataSets, Group
from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model, check_prior
from bayesjax.core.status import Status
from bayesjax.estimators.prior_normalization import divide_by_prior_mass

# A check takes 5 to 20 ms.
_SAMPLE_SIZE = 128


class _Prior(NamedTuple):
    """A distinct prior: which of the varying arrays it reads, and the data sets that have it."""

    is_read: list[bool]
    group: Group
    indices: list[int]


class BatchPriors:
    """The distinct priors of a batch. Each is integrated on the host, as for a single model."""

    def __init__(self, data_sets: DataSets) -> None:
        self.data_sets = data_sets
        groups = [] if data_sets.pilot.prior_is_normalized else data_sets.groups
        self.priors = [prior for group in groups for prior in self._find_distinct_priors(group)]

    def find_invalid(self, key: Array) -> np.ndarray:
        """Return a mask of the data sets whose prior is improper or has the wrong mass.

        Of many distinct priors a sample is checked, and the rest only if one in the sample is invalid.

        Raises:
            ValueError: If every prior is invalid.
        """
        is_invalid = np.zeros(self.data_sets.count, bool)
        if not any(map(self._is_invalid, self._select_sample())):
            return is_invalid
        invalid_priors = list(filter(self._is_invalid, self.priors))
        if len(invalid_priors) == len(self.priors):
            check_model(key, self._build_model(self.priors[0]))
        for prior in invalid_priors:
            is_invalid[prior.indices] = True
        return is_invalid

    def normalize(self, key: Array, results: Evidence, tol: float) -> Evidence:
        """Divide each reliable result by the mass of its prior."""
        fields = {name: getattr(results, name).copy() for name in ("raw_log_z", "stderr", "status")}
        log_masses, is_reliable = np.full(self.data_sets.count, np.nan), results.reliable
        for prior in self.priors:
            if self._is_invalid(prior):
                fields["status"][prior.indices] = Status.INVALID_INPUT
            elif indices := [index for index in prior.indices if is_reliable[index]]:
                normalized = divide_by_prior_mass(results[indices], key, self._build_model(prior), tol)
                log_masses[indices] = normalized.diagnostics["log_prior_mass"]
                for name, values in fields.items():
                    values[indices] = getattr(normalized, name)
        diagnostics = results.diagnostics | {"log_prior_mass": log_masses}
        return dataclasses.replace(results, diagnostics=diagnostics, **fields)

    def _find_distinct_priors(self, group: Group) -> list[_Prior]:
        layout = self.data_sets.layout

        def compute_log_prior(arrays: list[Array], point: Array) -> Array:
            model = layout.build_traced_model(arrays)[0]
            params, log_jacobian = model.constrain_with_jacobian(point)
            return model.log_prior(params, model.data) + log_jacobian

        arguments = self.data_sets.read_data_set(group.indices[0]), np.zeros(self.data_sets.pilot.dim)
        is_input_used = dce_jaxpr(jax.make_jaxpr(compute_log_prior)(*arguments).jaxpr, [True])[1]
        is_read = is_input_used[-len(arguments[0]) - 1 : -1]
        if not any(is_read):
            return [_Prior(is_read, group, group.indices.tolist())]
        columns = list(compress(self.data_sets.columns.values(), is_read))
        priors: dict[bytes, _Prior] = {}
        for index in group.indices.tolist():
            values = np.concatenate([fill_masked(column[index]).ravel() for column in columns], dtype=float)
            if not np.isnan(values).any():
                digest = hashlib.sha256(values.data).digest()
                priors.setdefault(digest, _Prior(is_read, group, [])).indices.append(index)
        return list(priors.values())

    def _select_sample(self) -> list[_Prior]:
        """Return evenly spaced priors, and those with the extreme values of each array."""
        if len(self.priors) <= _SAMPLE_SIZE:
            return self.priors
        by_index = {prior.indices[0]: prior for prior in self.priors}
        indices = np.array(list(by_index))
        spaced_indices = indices[np.linspace(0, len(indices) - 1, _SAMPLE_SIZE).astype(int)]
        return [by_index[index] for index in {*spaced_indices, *self.data_sets.find_extremes(indices)}]

    def _build_model(self, prior: _Prior) -> Model:
        """Take the arrays that `prior` does not read from its group's first data set, for equal shapes."""
        arrays_of_prior, first_arrays = map(
            self.data_sets.read_data_set, (prior.indices[0], prior.group.indices[0])
        )
        arrays = [
            x if is_read else np.nan_to_num(y)
            for x, y, is_read in zip(arrays_of_prior, first_arrays, prior.is_read, strict=True)
        ]
        return self.data_sets.layout.build_model(arrays)

    def _is_invalid(self, prior: _Prior) -> bool:
        return bool(check_prior(self._build_model(prior)).improper.any())
