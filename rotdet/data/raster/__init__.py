"""Raster reading and georeferencing."""
