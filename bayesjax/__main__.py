"""Does age help to predict diabetes? Compare two logistic regressions on the Pima data."""

import jax
import numpy as np
from jax import Array

import bayesjax as bj


def log_prior(params: dict[str, Array], data: tuple[Array, Array]) -> Array:
    return (-0.5 * (params["beta"] / 10) ** 2 - np.log(10 * np.sqrt(2 * np.pi))).sum()


def log_likelihood(params: dict[str, Array], data: tuple[Array, Array]) -> Array:
    X, y = data
    return jax.nn.log_sigmoid((2 * y - 1) * (X @ params["beta"])).sum()


def logistic_regression(covariates: list[str]) -> bj.Model:
    table = bj.datasets.load("pima")
    columns = [(table[name] - table[name].mean()) / table[name].std(ddof=1) for name in covariates]
    X = np.column_stack([np.ones(len(columns[0])), *columns])
    return bj.Model({"beta": bj.real(X.shape[1])}, log_prior, log_likelihood, data=(X, table["diabetes"]))


def main() -> None:
    base = ["npreg", "glu", "bmi", "ped"]
    models = {"without age": logistic_regression(base), "with age": logistic_regression([*base, "age"])}
    results = {
        name: bj.evidence(jax.random.key(seed), model, tol=0.0004)
        for seed, (name, model) in enumerate(models.items())
    }
    print(f"Pima diabetes: logistic regression on {', '.join(base)}, with N(0, 10^2) priors\n")
    print(bj.compare(results))


if __name__ == "__main__":
    main()
