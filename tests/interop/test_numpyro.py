import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesjax as bj
from benchmarks import hard_problems, numpyro_problems

KEY = jax.random.key(0)


def test_density_equals_reference_model():
    reference = hard_problems.eight_schools(False).model
    converted = bj.from_numpyro(numpyro_problems.eight_schools, *map(list, reference.data), centred=False)
    assert list(converted.params) == ["mu", "tau", "z"]
    point = np.linspace(-1, 2, 10)
    assert converted.log_density(point) == pytest.approx(float(reference.log_density(point)), rel=1e-6)
    reconverted = bj.from_numpyro(numpyro_problems.eight_schools, np.zeros(8), np.ones(8), centred=False)
    assert jax.tree.structure(reconverted) == jax.tree.structure(converted)


def test_dependent_support_keeps_prior_mass(integrate_density):
    def program(limit):
        upper = numpyro.sample("upper", dist.Uniform(1.0, limit))
        numpyro.factor("mean", jnp.log(numpyro.sample("x", dist.Uniform(0, upper))))

    assert integrate_density(bj.from_numpyro(program, 5.0)) == pytest.approx(np.log(1.5), abs=1e-4)


def test_density_applies_masks_and_scales():
    def program(y, is_observed):
        mean = numpyro.sample("mean", dist.Normal())
        with (
            numpyro.plate("rows", 3),
            numpyro.handlers.mask(mask=is_observed),
            numpyro.handlers.scale(scale=2.0),
        ):
            numpyro.sample("y", dist.Normal(mean), obs=y)

    model = bj.from_numpyro(program, [1, 2, 3], is_observed=[True, False, True])
    assert model.log_density(np.zeros(1)) == pytest.approx(stats.norm.logpdf([0, 1, 1, 3, 3]).sum())


def test_plate_size_may_depend_on_data_values():
    def program(group, y):
        with numpyro.plate("groups", len(np.unique(group))):
            effect = numpyro.sample("effect", dist.Normal())
        numpyro.sample("y", dist.Normal(effect[group]), obs=y)

    model = bj.from_numpyro(program, np.array([0, 1, 1]), np.array([1.0, 2.0, 3.0]))
    assert model.log_density(np.zeros(2)) == pytest.approx(stats.norm.logpdf([0, 0, 1, 2, 3]).sum())


def sample_flat_prior():
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))), obs=1.0
    )


def subsample_plate():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (sample_flat_prior, "'mean' is improper"),
        (lambda: numpyro.sample("k", dist.Bernoulli(0.5)), "discrete latent site 'k'"),
        (lambda: numpyro.param("w", 1.0), "param site 'w'"),
        (subsample_plate, "subsamples the plate 'rows'"),
        (lambda: None, "no latent"),
    ],
)
def test_unsupported_site_raises_with_its_name(program, message):
    with pytest.raises(ValueError, match=message):
        bj.evidence(KEY, bj.from_numpyro(program))
