"""Metrics, calibration, robustness checks and the data set audit."""
