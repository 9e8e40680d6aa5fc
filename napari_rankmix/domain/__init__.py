"""Value types, geometry, recipes and errors that every other package imports."""
