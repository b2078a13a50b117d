"""Continuous monitoring: audio sources, alarms and alerts."""
