"""A restart that has stopped, in a block whose other restarts go on.

It goes on taking steps. Only what will be read of its state is held, as holding a leaf costs a pass
over it at every step. The rest, such as an optimizer's moments, may then hold anything.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxadapt.core import BlackBox, Info, Method, Problem, best_of
from jaxadapt.engines.blend import blend
from jaxadapt.engines.jaxpr import dataflow, snapshot
from jaxadapt.trees import Tree, ravel


def _is_read(method: Method, state: Any) -> list[bool]:
    """For each leaf, whether a record or the result depends on it."""

    def read(state: Any) -> Tree:
        best = best_of(state) if isinstance(method, BlackBox) else None
        return state.point, method.answer(state), best

    return dataflow.inputs_read(snapshot.trace(read, state)[0])


def step(
    key: Array, method: Method, state: Any, problem: Problem, running: Array
) -> tuple[Any, Info]:
    """The method's step. Unless it is ``running``, the user's loss sees only the held point."""

    def loss(point: Tree) -> Array:
        return problem.loss(jnp.where(running, ravel(point), ravel(state.point)))

    guarded = problem if all(_is_read(method, state)) else problem._replace(loss=loss)
    return method.step(key, state, guarded)


def hold(method: Method, new: Any, old: Any, running: Array) -> Any:
    """The new state, with what is read of the old one unless the restart is ``running``."""
    leaves, structure = jax.tree.flatten(new)
    olds = enumerate(zip(jax.tree.leaves(old), _is_read(method, old), strict=True))
    held = {n: leaf for n, (leaf, is_read) in olds if is_read}
    held = blend(running, {n: leaves[n] for n in held}, held)
    return jax.tree.unflatten(structure, [held.get(n, leaf) for n, leaf in enumerate(leaves)])
