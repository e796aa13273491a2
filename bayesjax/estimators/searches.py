"""The methods that describe a posterior for later ones, and give no estimate."""

import dataclasses

from bayesjax.core.modes import MAX_DENSE_DIM
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.method import AttemptKind, Method, MethodOutput
from bayesjax.engine.state import PlanState
from bayesjax.numerics.types import Boolean
from bayesjax.search.mode_search import SearchOptions, find_model_modes
from bayesjax.search.structure_detection import detect_structure


@dataclasses.dataclass(frozen=True)
class ModeSearch(Method):
    """Newton's method from many starts."""

    name = "mode_search"

    options: SearchOptions = dataclasses.field(default_factory=SearchOptions)

    @property
    def attempt_kinds(self) -> tuple[AttemptKind, ...]:
        return ()

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.is_differentiable and structure.dim <= MAX_DENSE_DIM

    def should_run(self, state: PlanState) -> Boolean | bool:
        return state.modes is None and super().should_run(state)

    def run(self, state: PlanState) -> MethodOutput:
        modes = find_model_modes(state.key, state.model, state.get_prior_scan(), self.options)
        return MethodOutput(modes=modes, evaluations=modes.evaluations)


@dataclasses.dataclass(frozen=True)
class StructureDetection(Method):
    """Completes the declared structure. A regular posterior is answered before it, and never pays for it."""

    name = "structure_detection"
    is_traceable = False

    @property
    def attempt_kinds(self) -> tuple[AttemptKind, ...]:
        return ()

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.is_differentiable and not structure.is_complete

    def should_run(self, state: PlanState) -> Boolean:
        return ~state.reconciliation.is_final

    def run(self, state: PlanState) -> MethodOutput:
        structure, evaluations = detect_structure(
            state.key, state.model, state.get_prior_scan(), state.structure
        )
        return MethodOutput(structure=structure, evaluations=evaluations)
