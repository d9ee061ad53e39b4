"""Sweeps: many runs on the same prepared data, and their comparison."""
