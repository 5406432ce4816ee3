"""Methods: a pure ``init`` and ``step`` for one restart."""
