"""Label formats, rasters, downloads and tiles. This package does not import torch."""
