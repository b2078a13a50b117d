"""Persistent state: model directories and the history database."""
