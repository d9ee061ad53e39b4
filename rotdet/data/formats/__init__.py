"""Label formats, one module each. Parsers return LabelFile objects, and writers take a Dataset."""
