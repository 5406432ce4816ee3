"""jaxadapt."""
