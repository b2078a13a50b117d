"""Locates tones, knocking and bands of noise in frequency and time."""
