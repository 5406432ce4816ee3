"""The delta rule and its kin: turn wanted changes of pre-activations into weights."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxadapt.arguments import choice
from jaxadapt.networks.base import Layer, Trace
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree

Rule = Literal["delta", "normalised", "least_squares"]
RULES = ("delta", "normalised", "least_squares")

_PANEL = 24  # Rows that are cleared one by one.


def fit_weights(
    inputs: ArrayLike, changes: ArrayLike, rule: Rule = "delta", ridge: float = 0.0
) -> Layer:
    """The change of a layer's ``{"w", "b"}`` that moves its pre-activations towards ``changes``.

    With z the inputs and a leading 1, and d the changes, averaged over all leading axes:

        delta           mean(z d)                 Widrow and Hoff's rule
        normalised      mean(z d / |z|^2)         for one pattern, gives exactly d
        least_squares   (mean(z z) + ridge)^-1 mean(z d)

    Least squares is the best fit that the 1999 paper proves to exist. With no ridge and dependent
    inputs there are many, and this is the shortest.

    >>> change = ja.fit_weights([[1.0], [2.0]], [[3.0], [5.0]], "least_squares")
    >>> round(float(change["w"][0, 0]), 3), round(float(change["b"][0]), 3)
    (2.0, 1.0)
    """
    choice(rule, "rule", RULES)
    z, d = (jnp.asarray(a, jnp.result_type(a, 1.0)) for a in map(jnp.asarray, (inputs, changes)))
    z, d = z.reshape(-1, z.shape[-1]), d.reshape(-1, d.shape[-1])
    if len(z) != len(d):
        raise ValueError(f"inputs has {len(z)} patterns but changes has {len(d)}")
    return _fit(z, d, rule, ridge)


def _fit(z: Array, d: Array, rule: Rule, ridge: float, weights: Array | None = None) -> Layer:
    """``weights`` weigh each row's ``z z`` alone, as ``d`` comes weighted."""
    if rule == "normalised":
        d = d / (1 + jnp.sum(jnp.square(z), 1, keepdims=True))
    if rule != "least_squares":
        return {"w": z.T @ d / len(z), "b": d.mean(0)}
    z = jnp.pad(z, ((0, 0), (0, 1)), constant_values=1)
    if weights is not None:
        roots = jnp.sqrt(weights)
        z, d = z * roots, d / jnp.where(roots > 0, roots, 1)
    if ridge == 0:
        both = jnp.linalg.lstsq(z, d)[0]
    elif len(z) < z.shape[1]:  # The same solution, from the smaller of the two Gram matrices.
        both = z.T @ solve_damped(z @ z.T / len(z), ridge, d / len(z))
    else:
        both = solve_damped(z.T @ z / len(z), ridge, z.T @ d / len(z))
    return {"w": both[:-1], "b": both[-1]}


def solve_damped(gram: Array, ridge: float | Array, right: Array) -> Array:
    """``(gram + ridge)^-1 right``."""
    # On huge inputs rounding would outweigh the ridge, and the factorisation would fail.
    ridge_ = ridge + float(jnp.finfo(gram.dtype).eps) * 8 * jnp.trace(gram)
    damped = gram + ridge_ * jnp.eye(len(gram), dtype=gram.dtype)
    if jax.default_backend() == "cpu":
        return _eliminate(damped, right)
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), right)


def _eliminate(matrix: Array, right: Array) -> Array:
    """Gauss-Jordan, a panel of rows at a time, so that most of the work is matrix products.

    Mapped over restarts, LAPACK's calls can hang on a CPU with few cores.
    """
    panels = -(-len(matrix) // _PANEL)
    size = -(-len(matrix) // panels)
    padding = jnp.eye(panels * size - len(matrix), dtype=matrix.dtype)
    square = jax.scipy.linalg.block_diag(matrix, padding)
    table = jnp.concatenate([square, jnp.pad(right, ((0, len(padding)), (0, 0)))], 1)
    cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

    def clear_panel(number: Array, table: Array) -> Array:
        first = number * size

        def clear(index: Array, rows: Array) -> Array:
            column = cut(rows, first + index, 1, 1)
            row = cut(rows, index, 1) / cut(column, index, 1)
            return jnp.where(jnp.arange(size)[:, None] == index, row, rows - column * row)

        rows = lax.fori_loop(0, size, clear, cut(table, first, size))
        if panels == 1:
            return rows
        table -= cut(table, first, size, 1) @ rows
        return lax.dynamic_update_slice_in_dim(table, rows, first, 0)

    return lax.fori_loop(0, panels, clear_panel, table)[: len(matrix), len(square) :]


def fit_layers(
    batch: Batch, trace: Trace, deltas: Tree, rule: Rule = "delta", ridge: float = 0.0
) -> Tree:
    """Fit a built-in network's trained weights to ``deltas``, an array for each site."""
    rows, layers = batch.rows, []
    inputs = jax.vmap(batch.model.net.layer_inputs)(rows.patterns, trace)
    for site, (z, delta) in enumerate(zip(inputs, jax.tree.leaves(deltas), strict=True)):
        # A site that is visited at every tick collects the sum of their changes.
        changes = (rows.weigh(delta) * (z[0].size // z.shape[-1])).reshape(-1, delta.shape[-1])
        weights = None
        if rows.ticks_in_use(site > 0) is not None:
            weights = rows.weigh_ticks(jnp.ones_like(z[..., :1]), site > 0).reshape(-1, 1)
        layers.append(_fit(z.reshape(-1, z.shape[-1]), changes, rule, ridge, weights))
    return batch.model.partition.split(layers)[0]
