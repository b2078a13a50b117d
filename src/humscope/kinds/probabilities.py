"""Conversions of a classifier's outputs to probabilities."""

import numpy as np


def compute_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Return the float64 softmax of `logits / temperature` over the last axis."""
    scaled_logits = np.asarray(logits, np.float64) / temperature
    weights = np.exp(scaled_logits - scaled_logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def to_class_probabilities(classes: list[str], probabilities: np.ndarray) -> dict[str, float]:
    """Return `probabilities`, of shape (classes,), by class name and rounded for output."""
    return {name: round(float(value), 6) for name, value in zip(classes, probabilities, strict=True)}
