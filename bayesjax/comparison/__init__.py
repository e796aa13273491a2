"""Model probabilities, jumps between models, decisions, averaging and prediction."""
