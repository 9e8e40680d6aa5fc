"""Training, evaluation and inference of slide models and ensembles on stored features."""
