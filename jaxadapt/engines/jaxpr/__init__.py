"""Reading and reinterpreting jaxprs: one walker, one table of primitives, one cache policy."""
