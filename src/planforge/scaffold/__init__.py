"""`planforge init`: working out what a model is and wants, and writing its first project file."""
