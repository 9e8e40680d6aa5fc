"""The verbs, as functions of a project."""
