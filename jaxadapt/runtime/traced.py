"""A run under a caller's ``jit`` or ``vmap``: one pure loop for each block of restarts."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt.core import Method
from jaxadapt.engines import blocks, choice
from jaxadapt.runtime import kernel
from jaxadapt.runtime.chunks import Chunk
from jaxadapt.runtime.plan import Plan
from jaxadapt.search.restart import End
from jaxadapt.trees import Tree


def run(plan: Plan) -> tuple[End, dict]:
    """Every restart's end, and its records."""
    job, method, signature, seeds, _, times, options, _ = plan
    if options.checkpoint is not None:
        raise ValueError("checkpoint cannot be written under jit or vmap; call from plain Python")
    count, analysis = len(seeds), signature.analysis
    engine = choice.choose(options.engine, analysis.workload, count, choice.local_devices()[:1])
    job, method = not_differentiable((job, method))
    step = functools.partial(analysis.step, job)
    stops = jnp.append(times, job.horizon)
    chunk = Chunk(jnp.int32(0), jnp.int32(len(stops)), jnp.int32(len(times)), stops)

    def whole(block: tuple[Array, Method]) -> tuple[End, dict]:
        runs, _ = engine.map(functools.partial(analysis.start, job))(*block)
        runs, records = kernel.run_chunk(engine, job, step, chunk, runs)
        return engine.map(functools.partial(analysis.finish, job))(runs), records

    rows = blocks.padded_rows(count, engine.block)
    inputs = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count,))[rows], (seeds, method))
    results = lax.map(whole, inputs)
    return jax.tree.map(lambda leaf: leaf.reshape(rows.size, *leaf.shape[2:])[:count], results)


@jax.custom_jvp
def not_differentiable(tree: Tree) -> Tree:
    """The tree itself. A derivative through it is an error, where it would be a silent zero."""
    return tree


@not_differentiable.defjvp
def _refuse_derivative(primals: Tree, tangents: Tree) -> NoReturn:
    raise TypeError(
        "a search cannot be differentiated: its result moves in jumps. Wrap its inputs in "
        "jax.lax.stop_gradient, or tune them with an outer ja.minimize."
    )
