"""Diagnosis of rolling-element bearings by envelope analysis. It needs no trained model."""
