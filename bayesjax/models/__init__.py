"""Ready-made Gibbs samplers and model spaces."""
