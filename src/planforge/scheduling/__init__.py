"""Deciding what the schedule and the sensors start, and when they try again."""
