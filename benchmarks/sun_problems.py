"""The data sets of the unified skew-normal benchmarks."""

import numpy as np

import bayesjax as bj
from benchmarks.harness import read_csv, standardize


def simulated(n, p):
    """An intercept and N(0, 0.5^2) covariates; the true coefficients are uniform on (-5, 5) / sqrt(p)."""
    rng = np.random.default_rng([n, p])
    X = rng.normal(0, 0.5, (n, p))
    X[:, 0] = 1
    return X, X @ rng.uniform(-5, 5, p) / np.sqrt(p) + rng.normal(size=n) > 0


def pima():
    data = bj.datasets.load("pima")
    y = data.pop("diabetes")
    return standardize(*data.values()), y


def lesion(data_directory):
    y, *features = read_csv(data_directory, "lesion").values()
    X = standardize(*features)
    X[:, 1:] *= 0.5
    return X, y


def orthant_covariance(X, y, sd):
    """The probit evidence under the prior N(0, sd^2 I) is P(z > 0) for z normal with this covariance."""
    signed = (2.0 * y - 1)[:, None] * X
    return np.eye(len(y)) + sd**2 * signed @ signed.T


def orthants(data_directory):
    """Name and covariance of each box problem."""
    for n, p in (100, 1000), (300, 9000), (200, 200), (200, 50):
        yield f"{n}, {p}", orthant_covariance(*simulated(n, p), 5.0)
    yield "lesion", orthant_covariance(*lesion(data_directory), 5.0)
    yield "Pima", orthant_covariance(*pima(), 10.0)


def nodal_models(data_directory):
    """The design of each of Chib's nine models, by name, and the labels."""
    data = read_csv(data_directory, "nodal")
    data["acid"] = np.log(data["acid"])
    terms = [
        "",
        "age",
        "acid",
        "xray",
        "size",
        "grade",
        "acid size",
        "acid xray size",
        "acid xray size grade",
    ]
    designs = {
        f"m{number}": np.column_stack([np.ones(len(data["nodal"])), *(data[name] for name in names.split())])
        for number, names in enumerate(terms, 1)
    }
    return designs, data["nodal"]


def mroz():
    data = bj.datasets.load("mroz")
    data["squared"] = data["experience"] ** 2.0
    names = "nwifeinc", "education", "experience", "squared", "age", "youngkids", "oldkids"
    return standardize(*(data[name] for name in names)), data["hours"] / 1000


def tobin():
    data = bj.datasets.load("tobin")
    return standardize(data["age"], data["quant"]), data["durable"]


def travelmode():
    data = bj.datasets.load("travelmode")
    columns = [
        *(data["mode"] == mode for mode in ("air", "train", "bus")),
        data["wait"] / 100,
        data["gcost"] / 100,
    ]
    return np.column_stack(columns).reshape(-1, 4, 5), data["choice"].reshape(-1, 4).argmax(1)
