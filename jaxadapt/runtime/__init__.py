"""The host: chunks of time, compiling, progress and checkpoints."""
