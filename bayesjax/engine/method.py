"""The protocol of a method, and the plan that lists methods."""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import jax

from bayesjax.core.modes import Modes
from bayesjax.core.proposal import Proposal
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.numerics.types import Boolean, Real


class AttemptKind(NamedTuple):
    """The static fields of an `Attempt`."""

    method: str
    is_lower_bound: bool = True
    depends_on_previous: bool = False


class MethodOutput(NamedTuple):
    """One result for each of a method's `attempt_kinds`, and what it adds to the shared state.

    `evaluations` counts the calls of the user's likelihood that are in none of `results`.
    """

    results: tuple[MethodResult, ...] = ()
    modes: Modes | None = None
    proposal: Proposal | None = None
    structure: ModelStructure | None = None
    evaluations: Real = 0.0


class Method(abc.ABC):
    """One step of a `Plan`: an estimator, or a search or check that gives no estimate.

    A subclass sets `name` and writes `run`, in JAX if the plan is to be traced. It must be hashable and
    unchanging, since compiled code is cached by it. Each estimate is compared with the plan's others.

    Examples:
        >>> class GridSum(bj.Method):
        ...     name = "grid_sum"
        ...     def is_applicable(self, structure):
        ...         return structure.dim == 1
        ...     def run(self, state):
        ...         points = jnp.linspace(-10, 10, 201)[:, None]
        ...         log_terms = state.model.log_densities(points) + np.log(0.1)
        ...         log_z = jax.nn.logsumexp(log_terms)
        ...         error = abs(jax.nn.logsumexp(log_terms[::2]) + np.log(2) - log_z)
        ...         return bj.MethodResult(log_z, error, points=points, log_weights=log_terms)
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(1))
        >>> result = bj.evidence(jax.random.key(0), model, plan=bj.Plan([GridSum()]))
        >>> result.method, round(float(result.log_z), 4)
        ('grid_sum', 0.9189)
    """

    name: ClassVar[str]
    # If False, an estimate whose error is above `tol` lets the next method run.
    runs_until_tolerance: ClassVar[bool] = False
    requires_prior_scan: ClassVar[bool] = True
    requires_complete_structure: ClassVar[bool] = False
    # False if the shapes of its output depend on values, so that it runs only outside a trace.
    is_traceable: ClassVar[bool] = True

    @property
    def attempt_kinds(self) -> tuple[AttemptKind, ...]:
        return (AttemptKind(self.name),)

    def is_applicable(self, structure: ModelStructure) -> bool:
        """Whether the method can serve a model of this structure. If not, it is never traced or run."""
        return True

    def should_run(self, state: PlanState) -> Boolean | bool:
        """Whether to run, which may be traced. By default, unless an earlier method has the answer."""
        return ~state.reconciliation.has_answer

    @abc.abstractmethod
    def run(self, state: PlanState) -> MethodResult | MethodOutput:
        """Return an estimate. A result with the status NOT_APPLICABLE is ignored."""

    def specialize(self, pilot: PlanState) -> Self:
        # Returns the variant for posteriors like that of a finished run, which may compile less.
        return self


@jax.tree_util.register_pytree_node_class
class Plan:
    """A static sequence of methods, which `evidence` runs in order until one meets its tolerance.

    `build_plan` makes one. It can be closed over, or passed to a jitted function as an ordinary or a static
    argument. To add a method, write ``bj.Plan([method, *plan], plan.structure)``.

    Attributes:
        methods: The `Method` objects.
        structure: The `ModelStructure` that they use. If None, it is detected when a method needs it.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> bj.build_plan(jax.random.key(0), model).names
        ('mode_search', 'importance_sampling')
    """

    def __init__(self, methods: Sequence[Method], structure: ModelStructure | None = None) -> None:
        self.methods, self.structure = tuple(methods), structure
        if not self.methods:
            raise ValueError("methods must hold at least one Method")
        for method in self.methods:
            if not isinstance(method, Method) or not isinstance(getattr(method, "name", None), str):
                raise ValueError(f"methods must be instances of bj.Method with a name; got {method!r}")
            if type(method).__hash__ is None:
                raise ValueError(f"method {method.name!r} must be hashable; use @dataclass(frozen=True)")

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each method."""
        return tuple(method.name for method in self.methods)

    def __iter__(self) -> Iterator[Method]:
        return iter(self.methods)

    def __len__(self) -> int:
        return len(self.methods)

    def __getitem__(self, index: int) -> Method:
        return self.methods[index]

    def __repr__(self) -> str:
        return f"Plan({', '.join(self.names)})"

    def tree_flatten(self) -> tuple[tuple[ModelStructure | None], tuple[Method, ...]]:
        return (self.structure,), self.methods

    @classmethod
    def tree_unflatten(cls, methods: tuple[Method, ...], children: tuple[ModelStructure | None]) -> Plan:
        return cls(methods, *children)
