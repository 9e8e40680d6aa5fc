"""Encoders, multiple-instance learning and ensembles, on arrays and tensors only: no file access."""
