"""The candidate hyperparameters that the converters declare."""

import jax
import numpy as np
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan

import bayesjax as bj
from benchmarks import numpyro_problems, pymc_problems

Y, SIGMA = np.linspace(-3.0, 25.0, 8), np.linspace(9.0, 18.0, 8)
CONVERTERS = {
    "numpyro": lambda y, is_centred: bj.from_numpyro(numpyro_problems.eight_schools, y, SIGMA, is_centred),
    "pymc": lambda y, is_centred: bj.from_pymc(pymc_problems.eight_schools(y, SIGMA, is_centred)),
}


def get_candidates(model):
    return model.structure.candidate_hyperparameters.tolist()


@pytest.mark.parametrize("library", CONVERTERS)
def test_centred_hierarchy_declares_location_and_scale(library, count_compilations):
    model = CONVERTERS[library](Y, True)
    assert get_candidates(model) == [0, 1] and not model.structure.is_complete

    evaluate = jax.jit(lambda model: model.log_density(np.zeros(10)))
    log_density, other = evaluate(model), model.with_data(model.data | {"y": -Y})
    assert get_candidates(other) == [0, 1]
    assert count_compilations(lambda: evaluate(other)) == 0 and evaluate(other) == pytest.approx(log_density)


@pytest.mark.parametrize("library", CONVERTERS)
def test_non_centred_hierarchy_declares_no_candidates(library):
    structure = CONVERTERS[library](Y, False).structure
    assert structure.candidate_hyperparameters is None and not structure.is_complete


def test_candidates_are_unconstrained_coordinates_of_every_level():
    def program():
        sample("weights", dist.Dirichlet(np.ones(3)))
        scale = sample("scale", dist.HalfNormal())
        noise = sample("noise", dist.HalfNormal())
        schools = sample("schools", dist.Normal(np.zeros(2), scale))
        sample("y", dist.Normal(sample("classes", dist.Normal(schools)), noise), obs=Y[:2])

    with pm.Model() as pymc_model:
        pm.Dirichlet("weights", np.ones(3))
        scale, noise = pm.HalfNormal("scale"), pm.HalfNormal("noise")
        pm.Normal("y", pm.Normal("classes", pm.Normal("schools", np.zeros(2), scale)), noise, observed=Y[:2])
    assert get_candidates(bj.from_numpyro(program)) == get_candidates(bj.from_pymc(pymc_model)) == [2, 4, 5]


@pytest.mark.parametrize(("parent", "child"), [(0, 1), (0, 4), (1, 3), (2, 3), (3, 4)])
def test_single_dependence_is_found_between_any_two_sites(parent, child):
    def program():
        values = []
        for index in range(5):
            values.append(sample(f"x{index}", dist.Normal(values[parent] if index == child else 0.0)))

    assert get_candidates(bj.from_numpyro(program)) == [parent]


def test_series_in_scan_is_not_its_own_hyperparameter():
    def program():
        scale = sample("scale", dist.HalfNormal())
        scan(lambda previous, _: (sample("state", dist.Normal(previous, scale)), None), 0.0, None, length=4)

    assert get_candidates(bj.from_numpyro(program)) == [0]
