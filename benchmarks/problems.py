"""Models with known evidence, shared by the benchmarks and the tests.

Each builder returns a `Problem`. The truths are closed forms, quadrature, or (for the real data sets)
values computed independently by quadrature or by long importance sampling runs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln, log_ndtr
from scipy import special
from scipy import stats as scipy_stats

import bayesjax as bj
from benchmarks.harness import read_csv, standardize

normal = stats.norm.logpdf


class Problem(NamedTuple):
    model: bj.Model
    truth: float
    truth_error: float = 0.0


def inverse_gamma(x, shape, scale):
    return shape * jnp.log(scale) - gammaln(shape) - (shape + 1) * jnp.log(x) - scale / x


def log_integral(log_integrand, *axes):
    """The rectangle rule on an even grid, which is spectrally accurate for a smooth integrand that decays."""
    values = log_integrand(*np.meshgrid(*axes, indexing="ij", sparse=True))
    return float(special.logsumexp(values) + sum(np.log(axis[1] - axis[0]) for axis in axes))


def coefficient_prior(params, data):
    return normal(params["beta"], data["mean"], data["sd"]).sum()


def logit_likelihood(params, data):
    return jax.nn.log_sigmoid((2 * data["y"] - 1) * (data["X"] @ params["beta"])).sum()


def probit_likelihood(params, data):
    return log_ndtr((2 * data["y"] - 1) * (data["X"] @ params["beta"])).sum()


def binary_regression(likelihood, X, y, mean, sd):
    data = {"X": X, "y": y, "mean": float(mean), "sd": float(sd)}
    return bj.Model({"beta": bj.real(X.shape[1])}, coefficient_prior, likelihood, data)


def unit_prior(params, data):
    return normal(params["theta"]).sum()


def unit_likelihood(params, data):
    return normal(data["y"], params["theta"]).sum() + data["shift"]


def unit_gaussian(dim, shift=0.0):
    """theta ~ N(0, I) and y = 1 ~ N(theta, I). The posterior is N(1/2, I/2)."""
    model = bj.Model(
        {"theta": bj.real(dim)}, unit_prior, unit_likelihood, {"y": np.ones(dim), "shift": shift}
    )
    return Problem(model, dim * scipy_stats.norm.logpdf(1, 0, np.sqrt(2)) + shift)


def conjugate_prior(params, data):
    sd = 1 / jnp.sqrt(params["tau"] * data["precision"])
    tau = stats.gamma.logpdf(params["tau"], data["shape"], scale=1 / data["rate"])
    return normal(params["beta"], data["mean"], sd).sum() + tau


def precision_likelihood(params, data):
    residual = data["y"] - data["X"] @ params["beta"]
    return len(residual) / 2 * jnp.log(params["tau"] / (2 * np.pi)) - params["tau"] / 2 * jnp.sum(residual**2)


def conjugate_regression(X, y, mean, precision, shape, rate):
    """beta | tau ~ N(mean, 1 / (tau precision)), tau ~ Gamma(shape, rate), y ~ N(X beta, 1 / tau)."""
    n, p = X.shape
    mean, precision = np.broadcast_to(mean, p) * 1.0, np.broadcast_to(precision, p) * 1.0
    posterior_precision = np.diag(precision) + X.T @ X
    centre = np.linalg.solve(posterior_precision, precision * mean + X.T @ y)
    misfit = np.sum((y - X @ centre) ** 2) + precision @ (centre - mean) ** 2
    truth = (
        (np.log(precision).sum() - np.linalg.slogdet(posterior_precision)[1] - n * np.log(2 * np.pi)) / 2
        + shape * np.log(rate)
        - (shape + n / 2) * np.log(rate + misfit / 2)
        + special.gammaln(shape + n / 2)
        - special.gammaln(shape)
    )
    data = {"X": X, "y": y, "mean": mean, "precision": precision, "shape": shape * 1.0, "rate": rate * 1.0}
    params = {"beta": bj.real(p), "tau": bj.positive()}
    return Problem(bj.Model(params, conjugate_prior, precision_likelihood, data), truth)


def linear_regression(dim, rows, seed=0):
    """Simulated, with `dim` parameters in all and correlated columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, dim - 1)) + 0.5 * rng.normal(size=(rows, 1))
    y = X @ rng.normal(size=dim - 1) + rng.normal(size=rows)
    return conjugate_regression(X, y, 0.0, 1.0, 2.0, 2.0)


def pima(with_age=False, sd=10):
    table = bj.datasets.load("pima")
    X = standardize(*(table[name] for name in ["npreg", "glu", "bmi", "ped"] + ["age"] * with_age))
    truth = {(0, 10): -257.232588, (1, 10): -259.857602, (0, 1): -247.30358, (1, 1): -247.56269}[with_age, sd]
    return Problem(binary_regression(logit_likelihood, X, table["diabetes"], 0, sd), truth)


def pima_probit():
    table = bj.datasets.load("pima")
    X = standardize(*(table[name] for name in ["npreg", "glu", "bp", "skin", "bmi", "ped", "age"]))
    return Problem(binary_regression(probit_likelihood, X, table["diabetes"], 0, 10), -272.675052)


def tobit_prior(params, data):
    variance = inverse_gamma(params["variance"], 2.0, data["scale"]) if "variance" in params else 0.0
    return normal(params["beta"], 0, data["sd"]).sum() + variance


def tobit_likelihood(params, data):
    sigma = jnp.sqrt(params["variance"]) if "variance" in params else data["sigma"]
    mean = data["X"] @ params["beta"]
    return jnp.where(data["y"] > 0, normal(data["y"], mean, sigma), log_ndtr(-mean / sigma)).sum()


def tobit(name, known_sigma):
    table = bj.datasets.load(name)
    if name == "mroz":
        table["squared"] = table["experience"] ** 2
        names = ["nwifeinc", "education", "experience", "squared", "age", "youngkids", "oldkids"]
        data, truths = (
            {"y": table["hours"] / 1000, "sd": 5.0, "sigma": 1.12, "scale": 1.0},
            (-901.462531, -898.56838),
        )
    else:
        names = ["age", "quant"]
        data, truths = (
            {"y": table["durable"], "sd": 10.0, "sigma": 5.5, "scale": 25.0},
            (-35.507694, -34.650055),
        )
    data["X"] = standardize(*(table[column] for column in names))
    params = {"beta": bj.real(len(names) + 1)} | ({} if known_sigma else {"variance": bj.positive()})
    error = 0.00069 if name == "mroz" and not known_sigma else 0.0
    return Problem(bj.Model(params, tobit_prior, tobit_likelihood, data), truths[known_sigma], error)


def radiata(directory, column, conjugate):
    table = read_csv(directory, "radiata_friel_wyse" if conjugate else "radiata_williams")
    X = np.column_stack([np.ones(42), table[column] - table[column].mean()])
    if conjugate:
        return conjugate_regression(X, table["strength"], [3000, 185], [0.06, 6], 3, 180000)

    def log_prior(params, data):
        return coefficient_prior(params, data) + inverse_gamma(params["variance"], 3.0, 180000.0)

    def log_likelihood(params, data):
        return normal(data["y"], data["X"] @ params["beta"], jnp.sqrt(params["variance"])).sum()

    data = {"X": X, "y": table["strength"], "mean": [3000.0, 185.0], "sd": [1000.0, 100.0]}
    model = bj.Model({"beta": bj.real(2), "variance": bj.positive()}, log_prior, log_likelihood, data)
    return Problem(model, {"density": -309.924328, "adjusted_density": -301.435102}[column])


NODAL = {
    "": -38.49955,
    "age": -43.162238,
    "acid": -37.917538,
    "xray": -35.323787,
    "size": -37.231017,
    "grade": -39.079798,
    "acid size": -36.129333,
    "acid xray size": -34.549343,
    "acid xray size grade": -36.240648,
}


def nodal(directory, columns):
    table = read_csv(directory, "nodal")
    table["acid"] = np.log(table["acid"])
    X = np.column_stack([np.ones(53), *(table[name] for name in columns.split())])
    return Problem(binary_regression(probit_likelihood, X, table["nodal"], 0.75, 5), NODAL[columns])


def regular(directory=None):
    """Builders of the regular problems, by name. Radiata and nodal need their files' directory."""
    partial = functools.partial
    builders = {
        "linear d=3": partial(linear_regression, 3, 100),
        "linear d=50": partial(linear_regression, 50, 200),
        "pima probit": pima_probit,
    }
    for flag in (False, True):
        builders |= {f"pima m{1 + flag} sd={sd}": partial(pima, flag, sd) for sd in (10, 1)}
        builders |= {
            f"{name} {'known' if flag else 'unknown'} sigma": partial(tobit, name, flag)
            for name in ("mroz", "tobin")
        }
        for column in ("density", "adjusted_density") if directory else ():
            builders[f"radiata {'conjugate' if flag else 'independent'} {column}"] = partial(
                radiata, directory, column, flag
            )
    if directory:
        builders |= {f"nodal m{i + 1}": partial(nodal, directory, columns) for i, columns in enumerate(NODAL)}
    return builders
