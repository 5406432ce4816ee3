"""One restart: its stopping rules, its records and its result."""
