"""Measuring recall and prompts on labelled data, for `logmem eval`."""
