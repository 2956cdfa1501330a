"""The schedule and the sensors, and what they know of past runs."""
