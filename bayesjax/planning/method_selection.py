"""The selection of methods from a model's structure."""

from bayesjax.core.structure import ModelStructure
from bayesjax.engine.method import Method, Plan
from bayesjax.estimators.general_methods import select_general_methods
from bayesjax.estimators.hierarchical import HierarchicalImportanceSampling
from bayesjax.estimators.mode_importance import ModeImportanceSampling
from bayesjax.estimators.searches import ModeSearch, StructureDetection
from bayesjax.estimators.tempered_smc import TemperedSMC
lazy from bayesjax.estimators.bridge import BridgeSampling
lazy from bayesjax.sun.conjugate_method import ConjugateEvidence

METHOD_NAMES = ("auto", "importance_sampling", "hierarchical", "bridge_sampling", "smc")


def select_methods(structure: ModelStructure, *, has_draws: bool = False) -> tuple[Method, ...]:
    """Return every method that may apply to `structure`, in the order in which to try them."""
    methods = select_general_methods(structure)
    if has_draws:
        methods = (ModeSearch(), BridgeSampling(), *(m for m in methods if not isinstance(m, ModeSearch)))
    elif structure.conjugacy is not None:
        methods = (ConjugateEvidence(), *methods)
    return tuple(method for method in methods if method.is_applicable(structure))


def get_plan_methods(plan: Plan, *, has_draws: bool = False) -> tuple[Method, ...]:
    """Return the methods of `plan`, after a bridge from any draws, and with detection if one needs it."""
    methods = [ModeSearch(), BridgeSampling(), *plan] if has_draws else list(plan)
    indices = [index for index, method in enumerate(methods) if method.requires_complete_structure]
    if indices:
        methods.insert(indices[0], StructureDetection())
    return tuple(methods)


def get_omitted_methods(plan: Plan, structure: ModelStructure) -> tuple[Method, ...]:
    """Return the methods that may apply to `structure` and that `plan` lacks."""
    return tuple(method for method in select_methods(structure) if method.name not in plan.names)


def get_named_methods(name: str) -> tuple[Method, ...]:
    """Return the estimator of this name, after the search that it needs."""
    if name == "hierarchical":
        return StructureDetection(), HierarchicalImportanceSampling()
    if name == "bridge_sampling":
        return ModeSearch(), BridgeSampling(retries_with_mixture=True)
    return ModeSearch(), TemperedSMC() if name == "smc" else ModeImportanceSampling()
