"""The daemon: folds for a host's workers, keeps the indexes level, and reports on both."""
