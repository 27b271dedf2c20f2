"""What one open handle runs: appending to the log, following it, and reading the projection."""
