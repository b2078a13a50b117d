"""Result types, errors and utilities that every other package may import."""
