"""Format pipeline results as lines of text, for the command line, job records and the window."""
