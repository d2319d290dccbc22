"""Results on disk: a case's directory and record, and the batch summary."""
