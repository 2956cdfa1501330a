"""What every step is built on: its base class, its key, and what it is given to plan and to run."""
