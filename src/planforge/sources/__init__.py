"""What steps read from outside the store: the user's files, plugin libraries and the devices."""
