"""What moves events: from a call to the log, and from the log to the projections."""
