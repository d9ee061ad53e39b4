"""Heads: a feature pyramid to losses or candidate detections."""
