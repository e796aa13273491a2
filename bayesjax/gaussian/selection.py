"""The choice among several samplers of one distribution, by pilot runs.

Only the first sampler is compiled into a trace. If its pilot is insufficient, the others run on the host.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from bayesjax.gaussian.fallback import detach, run_fallback_if
from bayesjax.gaussian.results import IntegrationMethod
from bayesjax.gaussian.weighted import WeightedSampler
from bayesjax.numerics.control import copy_to_host
from bayesjax.numerics.types import Boolean, PyTree


class Candidate(NamedTuple):
    """A method, and the function that builds its sampler from the target distribution."""

    method: IntegrationMethod
    build_sampler: Callable[[PyTree], WeightedSampler]


class Trial[Pilot](NamedTuple):
    """A sampler and the output of its pilot run."""

    method: IntegrationMethod
    sampler: WeightedSampler
    pilot: Pilot


class SamplingTask[Pilot, Result](abc.ABC):
    """A pytree that defines what is computed from the selected sampler, in shapes that all samplers share."""

    target: PyTree

    @abc.abstractmethod
    def run_pilot(self, sampler: WeightedSampler, is_first: bool) -> Pilot:
        """Return a short run of `sampler`."""

    @abc.abstractmethod
    def is_sufficient(self, pilot: Pilot) -> Boolean:
        """Whether the first pilot completes the task, so that no other sampler is built."""

    @abc.abstractmethod
    def build_result(self, trial: Trial[Pilot]) -> Result:
        """Return the result from the pilot alone."""

    @abc.abstractmethod
    def get_sort_key(self, trial: Trial[Pilot], trials: Sequence[Trial[Pilot]]) -> tuple[float, ...]:
        """Return a key that is lowest for the best of `trials`. The values are concrete."""

    @abc.abstractmethod
    def complete(self, trial: Trial[Pilot]) -> Result:
        """Return the result from the best sampler, with further draws if needed. The values are concrete."""


def select_sampler[Pilot, Result](
    task: SamplingTask[Pilot, Result], candidates: tuple[Candidate, ...]
) -> tuple[Result, Trial[Pilot]]:
    """Run `task` with the first candidate or, if its pilot is insufficient, the one with the best pilot.

    Also returns the first trial. Only the sampler of that trial has a derivative.
    """
    method, build_sampler = candidates[0]
    sampler = build_sampler(task.target)
    task, fixed = detach(task), detach(sampler)
    pilot = copy_to_host(task.run_pilot(fixed, is_first=True))
    initial, is_needed = task.build_result(Trial(method, fixed, pilot)), ~task.is_sufficient(pilot)
    result = run_fallback_if(is_needed, _compare_pilots, initial, task, fixed, pilot, candidates=candidates)
    return result, Trial(method, sampler, pilot)


def _compare_pilots[Pilot, Result](
    _: Result,
    task: SamplingTask[Pilot, Result],
    sampler: WeightedSampler,
    pilot: Pilot,
    candidates: tuple[Candidate, ...],
) -> Result:
    trials = [Trial(candidates[0].method, sampler, jax.device_get(pilot))]
    for method, build_sampler in candidates[1:]:
        sampler = build_sampler(task.target)
        trials.append(Trial(method, sampler, jax.device_get(task.run_pilot(sampler, is_first=False))))
    return task.complete(min(trials, key=lambda trial: task.get_sort_key(trial, trials)))
