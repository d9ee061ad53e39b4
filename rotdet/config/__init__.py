"""The schema of params.yaml. Nothing here imports torch."""
