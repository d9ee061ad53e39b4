"""The tile store."""
