"""Keras architectures, layers and losses. This package does not access files."""
