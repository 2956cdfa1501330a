"""From a detector's outputs to boxes on the photo."""
