"""The data set audit: defects and leakage that would inflate a model's metrics."""
