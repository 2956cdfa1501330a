"""Python functions that a project file names, and the modules beside them."""
