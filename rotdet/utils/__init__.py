"""Errors, files, storage, fingerprints and logging. Nothing here is specific to detection."""
