"""Running methods: one driver, and the public calls that build problems for it."""
