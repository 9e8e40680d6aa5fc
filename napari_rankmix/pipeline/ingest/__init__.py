"""Build and update a cohort from a label table and a directory of slides."""
