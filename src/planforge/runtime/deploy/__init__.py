"""Putting releases in place on a host, and listing the engines that it holds."""
