"""Decoding, quality checks, features and augmentation. This package must not import TensorFlow."""
