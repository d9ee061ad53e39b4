"""Ray: its startup, resources and workers."""
