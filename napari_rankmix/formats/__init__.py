"""Readers and writers of external file formats: tables, annotations and feature files."""
