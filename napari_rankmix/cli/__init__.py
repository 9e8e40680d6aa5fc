"""The `rankmix` command: parsing and printing only."""
