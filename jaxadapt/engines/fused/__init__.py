"""A stand-in for ``jax.vmap`` that runs as one GPU kernel, with a thread for each restart.

`rules` turns a traced function into a graph of scalars (`graph`), with `rewrites` for the
primitives that Mosaic GPU lacks, and `kernel` emits that graph and launches it.
"""

from jaxadapt.engines.fused.kernel import vmap

__all__ = ["vmap"]
