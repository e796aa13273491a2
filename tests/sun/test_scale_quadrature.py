import numpy as np
import pytest
from scipy import special, stats

from bayesjax.sun.scale_quadrature import build_rule


@pytest.mark.parametrize("refinement", [2, 8])
@pytest.mark.parametrize("log_masses", [(0.0, 0.0), (0.0, -60.0), (-60.0, 0.0)])
def test_rule_integrates_narrow_peak_between_nodes(log_masses, refinement):
    def log_integrand(nodes):
        return special.logsumexp(
            stats.norm.logpdf(nodes[:, None], [-3.4, 7.0], [0.001, 0.004]) + log_masses, 1
        )

    rule = build_rule(log_integrand, (-2, 6), 1.0, depth=20, max_evaluations=500, refinement=refinement)
    assert rule.error < 1e-5
    assert special.logsumexp(rule.log_terms) == pytest.approx(special.logsumexp(log_masses), abs=1e-5)


def test_rule_has_infinite_error_for_divergent_integral():
    assert build_rule(np.zeros_like, (-2, 2), 1.0, depth=20, max_evaluations=500).error == np.inf
