"""From a model's outputs to boxes, classes and masks on the photo."""
