"""Necks: backbone feature maps to a feature pyramid."""
