"""Exporters for tables, per-slide files, model bundles and the HTML report."""
