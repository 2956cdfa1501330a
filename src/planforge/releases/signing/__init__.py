"""A release's provenance statement, and its signature."""
