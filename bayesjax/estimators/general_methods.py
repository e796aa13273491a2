"""The methods that need nothing of a model but its density, in the order in which they are tried."""

from bayesjax.core.structure import ModelStructure
from bayesjax.engine.method import Method
from bayesjax.estimators.hierarchical import HierarchicalImportanceSampling
from bayesjax.estimators.mode_importance import MAX_SMALL_DIM, ModeImportanceSampling
from bayesjax.estimators.nested import NestedLaplace
from bayesjax.estimators.searches import ModeSearch, StructureDetection
from bayesjax.estimators.tempered_smc import AnnealedSMC, RestartedSMC, TemperedSMC


def select_general_methods(structure: ModelStructure) -> tuple[Method, ...]:
    """Return those that may apply to `structure`."""
    from_modes = (ModeSearch(), ModeImportanceSampling())
    from_structure = (StructureDetection(), HierarchicalImportanceSampling())
    # A dense search of a large hierarchy takes longer than the whole hierarchical method.
    first = (
        (*from_modes, *from_structure) if structure.dim <= MAX_SMALL_DIM else (*from_structure, *from_modes)
    )
    methods = (*first, NestedLaplace(), AnnealedSMC(), TemperedSMC(), RestartedSMC())
    return tuple(method for method in methods if method.is_applicable(structure))
