"""A run under a caller's ``jit`` or ``vmap``: one pure loop for each block of restarts."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt.engines import blocks, choice
from jaxadapt.methods.base import Method
from jaxadapt.running import kernel, programs
from jaxadapt.running.options import Options
from jaxadapt.running.programs import Blueprint, Leg
from jaxadapt.running.restart import End, Job
from jaxadapt.trees import Tree


def run(
    job: Job,
    method: Method,
    blueprint: Blueprint,
    seeds: np.ndarray,
    times: np.ndarray,
    options: Options,
) -> tuple[End, dict]:
    """Every restart's end, and its records at ``times``."""
    if options.checkpoint is not None:
        raise ValueError("checkpoint cannot be written under jit or vmap; call from plain Python")
    count = len(seeds)
    engine = choice.choose(
        options.engine, blueprint.survey.workload, count, choice.local_devices()[:1]
    )
    job, method = not_differentiable((job, method))
    stops = jnp.append(times, job.horizon)
    leg = Leg(jnp.int32(0), jnp.int32(len(stops)), jnp.int32(len(times)), stops)

    def whole(block: tuple[Array, Method]) -> tuple[End, dict]:
        runs, _ = engine.map(job.start)(*block)
        with kernel.explained():
            runs, records = programs.advance(engine, job, leg, runs)
        return engine.map(job.finish)(runs), records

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
