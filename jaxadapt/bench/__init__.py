"""``python -m jaxadapt bench``: how fast this device runs each method."""

from jaxadapt.bench.command import main

__all__ = ["main"]
