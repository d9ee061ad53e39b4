"""The built-in combinations of a backbone, a neck and a head."""
