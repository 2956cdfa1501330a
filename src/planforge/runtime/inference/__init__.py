"""Loading, running and timing engines."""
