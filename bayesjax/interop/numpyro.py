"""A NumPyro model as a `Model`."""

from bayesjax.core.model import Model
from bayesjax.interop.numpyro_arguments import Argument, align_arguments, list_splits
from bayesjax.interop.numpyro_converter import Converter
from bayesjax.interop.numpyro_program import ModelFunction, get_signature
from bayesjax.interop.sites import SiteError
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.precision import full_precision


def from_numpyro(
    fn: ModelFunction,
    *args: Argument,
    improper: tuple[str, ...] = (),
    normalize_prior: bool = False,
    **kwargs: Argument,
) -> Model:
    """The `Model` of a NumPyro function called with these arguments.

    Latent sample sites are the parameters and define the prior. Observed sites and factors define the
    likelihood, except that a factor of 0 and -inf that reads no observations restricts the prior. Arrays and
    floats among the arguments become the model's data, a dict by argument name, and anything else (a plate's
    size, a flag, a configuration object) is fixed. If the function needs the values of its arrays in Python,
    all arguments are fixed.

    Args:
        fn: The NumPyro model.
        *args: Its positional arguments.
        improper: The sites whose prior is intentionally improper.
        normalize_prior: Whether to divide the prior by its estimated mass; see `Model`.
        **kwargs: Its keyword arguments.

    Reference: Phan, Pradhan and Jankowiak (2019), Composable effects for flexible and accelerated
    probabilistic programming in NumPyro.

    Examples:
        >>> import numpyro, numpyro.distributions as dist
        >>> def coin(heads):
        ...     numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Uniform())), obs=heads)
        >>> bj.from_numpyro(coin, 7)
        Model(p: ())
    """
    if not callable(fn):
        raise ValueError(f"fn must be a NumPyro model function; got {fn!r}")
    arguments = align_arguments(get_signature(fn).bind(*args, **kwargs).arguments)
    with full_precision(float64=not is_tracing()):
        converter = _select_converter(fn, arguments)
        return converter.convert({improper} if isinstance(improper, str) else set(improper), normalize_prior)


def _select_converter(fn: ModelFunction, arguments: dict[str, Argument]) -> Converter:
    """Return the converter for the first split of the arguments that `fn` accepts."""
    candidate = None
    for split in list_splits(arguments):
        if candidate is not None and not split.keeps_labels:
            continue
        try:
            converter = Converter(fn, split)
        except SiteError:
            if candidate is None:
                raise
            continue
        except Exception as error:
            # `fn` may use an array's values in Python, or the attributes of a frame.
            last_error = error
            continue
        # Series and frames reduce and index unlike arrays: `std` has another default, and `x[0]` is a label.
        if split.keeps_labels or is_tracing() or (split.data and not converter.reduces_data()):
            return candidate if candidate and candidate.has_same_density(converter) else converter
        candidate = converter
    if candidate is None:
        raise last_error
    return candidate
