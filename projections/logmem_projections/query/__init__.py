"""The reads. With fold/ and search/, the only code that sees a transaction."""
