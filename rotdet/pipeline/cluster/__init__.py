"""Runs on a Ray cluster whose nodes need share no disk."""
