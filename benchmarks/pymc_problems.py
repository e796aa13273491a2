"""Eight schools, the turtles and Pima as PyMC models."""

import numpy as np
import pymc as pm


def eight_schools(y, sigma, centred):
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = (
            pm.Normal("theta", mu, tau, dims="school")
            if centred
            else mu + tau * pm.Normal("z", dims="school")
        )
        pm.Normal("y", theta, sigma, observed=y, dims="school")
    return model


def turtles(survived, weight, clutch):
    with pm.Model() as model:
        alpha = pm.Normal("alpha", 0, np.sqrt(10), shape=2)
        # A uniform share gives the variance the density 1 / (1 + variance)^2.
        share = pm.Uniform("share")
        b = pm.Normal("b", 0, pm.math.sqrt(share / (1 - share)), shape=31)
        pm.Bernoulli(
            "survived", pm.math.invprobit(alpha[0] + alpha[1] * weight + b[clutch]), observed=survived
        )
    return model


def logistic(X, y, sd):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Data("X", X) @ pm.Normal("beta", 0, sd, shape=X.shape[1]), observed=y)
    return model
