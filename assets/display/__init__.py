"""What the UI shows of the store: metadata, events and the results of checks."""
