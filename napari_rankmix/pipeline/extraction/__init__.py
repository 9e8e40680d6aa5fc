"""Feature extraction, quality control and encoder pretraining on slide pixels."""
