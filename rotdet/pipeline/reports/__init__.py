"""Markdown reports, tables and plots."""
