"""Local search: a derivative, found by trials, for a piece of a model that has none.

`trials` has the estimator, `primitive` makes it a JAX operation, `probes` reads a piece's structure
from its values, and `opening` finds the pieces that hang from a model's taps.
"""
