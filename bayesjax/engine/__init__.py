"""The method protocol, the runner of plans, and the loops that all methods share."""
