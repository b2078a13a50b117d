"""Data sets, splits and fitting."""
