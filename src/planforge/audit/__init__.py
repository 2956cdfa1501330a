"""Saying what a deployed engine file is, what it was made from, and whether it should still be there."""
