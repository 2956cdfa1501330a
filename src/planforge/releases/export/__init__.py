"""Writing a release out for another tool."""
