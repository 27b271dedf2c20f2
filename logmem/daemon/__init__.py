"""The daemon: folds for a host's workers, keeps the indexes caught up, and reports on both."""
