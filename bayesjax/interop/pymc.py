"""A PyMC model as a `Model`."""

from bayesjax.core.extras import import_optional
from bayesjax.core.model import Model
from bayesjax.numerics.precision import full_precision
lazy from bayesjax.interop.pymc_converter import convert_model


def from_pymc(model: object, *, improper: tuple[str, ...] = (), normalize_prior: bool = False) -> Model:
    """The `Model` of a PyMC model: ``Z = integral of exp(observed terms + potentials) prior(theta) d theta``.

    Free variables are the parameters and define the prior, which a potential of 0 and -inf that reads no
    observations restricts. An `ordered` transform restricts it too, and the prior is renormalised there.
    Observations and `pm.Data` become `model.data`, a dict by name, unless their values set a shape. Dims and
    coords label the draws.

    Args:
        model: A `pymc.Model`.
        improper: The variables whose prior is intentionally improper.
        normalize_prior: Whether to divide the prior by its estimated mass; see `Model`.

    Reference: Abril-Pla et al. (2023), PyMC: a modern, and comprehensive probabilistic programming framework
    in Python, PeerJ Computer Science 9.

    Examples:
        >>> import pymc as pm
        >>> with pm.Model() as coin:
        ...     heads = pm.Binomial("heads", 10, pm.Beta("p", 1, 1), observed=7)
        >>> bj.from_pymc(coin)
        Model(p: ())
    """
    if not isinstance(model, import_optional("pymc").model.core.BaseModel):
        raise ValueError(f"model must be a pymc.Model; got {type(model).__name__}")
    with full_precision(float64=True):
        return convert_model(model, (improper,) if isinstance(improper, str) else improper, normalize_prior)
