"""Detection metrics on whole scenes. This package does not import torch."""
