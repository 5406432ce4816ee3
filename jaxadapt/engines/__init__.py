"""Stand-ins for ``jax.vmap`` over the run axis. They know no method and no network."""
