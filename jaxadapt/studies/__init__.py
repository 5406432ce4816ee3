"""Many seeds of many methods: running them, and what can be said of the outcome."""
