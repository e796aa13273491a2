"""One file an estimator of the evidence, and the automatic choice among them."""
