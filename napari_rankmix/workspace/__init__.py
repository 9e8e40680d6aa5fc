"""State and controllers of the review window, independent of Qt and torch."""
