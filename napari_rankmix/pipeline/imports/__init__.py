"""Import annotations, features, reviews, HistoQC results and models into a project."""
