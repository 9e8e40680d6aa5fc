"""Folds, consensus, metrics and rankings, computed in memory without I/O."""
