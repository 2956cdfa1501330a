"""Deploying releases to hosts, and rolling them back."""
