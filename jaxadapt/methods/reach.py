"""Checks, before training, that a method's update can reach every trained leaf."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxadapt.losses import Loss
from jaxadapt.methods.batch import Batch, Rows
from jaxadapt.networks.base import BuiltIn
from jaxadapt.networks.taps import RecordingTap, Tap
from jaxadapt.tracing import dataflow
from jaxadapt.trees import Tree


def first_row(batch: Batch) -> Rows:
    """One pattern and its target, to read shapes and structure from."""
    return jax.tree.map(lambda leaf: leaf[0], batch.rows)


def _names(batch: Batch, leaves: frozenset[int]) -> str:
    return ", ".join(f"params{batch.model.partition.names[leaf]}" for leaf in sorted(leaves))


def check_gradient_exists(batch: Batch, point: Tree) -> None:
    """Raise if a step or a callback stands between a trained leaf and the loss."""
    model, row = batch.model, first_row(batch)

    def forward(point: Tree) -> Array:
        return model.net.forward(batch.params(point), row.patterns, Tap(row.patterns.key))

    output = jax.eval_shape(forward, point)
    obstacle = ""
    if isinstance(model.loss, Loss):
        smooth_loss = model.loss.derivative is not None
    else:
        smooth_loss = dataflow.has_derivative(lambda o: model.score(o, row.targets), output)
    if not smooth_loss:
        obstacle = "the loss"
    elif isinstance(model.net, BuiltIn):
        obstacle = "" if model.net.is_smooth() else "the activation"
    else:
        found = dataflow.join(*dataflow.sources(forward, point))
        if cut_off := frozenset(range(len(model.partition.names))) - found.smooth:
            obstacle = f"the path from {_names(batch, cut_off)}"
    if obstacle:
        raise ValueError(
            f"backprop cannot work here: {obstacle} has no gradient. "
            "Use method=ja.neuron_search(), which needs none."
        )


def trained_sites(batch: Batch, point: Tree) -> list[bool]:
    """For each site, whether a trained leaf feeds it. Raises if the taps miss a leaf."""
    model, pattern = batch.model, first_row(batch).patterns
    if isinstance(model.net, BuiltIn):
        return [bool(jax.tree.leaves(layer)) for layer in point]

    def forward(point: Tree) -> tuple[Array, Tree]:
        tap = RecordingTap(key=pattern.key, cut=True)
        return model.net.forward(batch.params(point), pattern, tap), tap.records

    output, *sites = dataflow.sources(forward, point)
    tapped = dataflow.join(*sites)
    bypassing = output.smooth | output.stepped
    stepped = tapped.stepped - bypassing
    unused = frozenset(range(len(model.partition.names))) - tapped.smooth - bypassing - stepped
    faults = {
        "reach the output without passing a tap": bypassing,
        "pass a step or a comparison before their tap": stepped,
        "reach no tap": unused,
    }
    if found := [f"{_names(batch, leaves)} {fault}" for fault, leaves in faults.items() if leaves]:
        raise ValueError(
            f"neuron search cannot train this network: {'; '.join(found)}. Call rho = tap(rho) "
            "just before each activation and on the output, round weights with ja.quantise, "
            "freeze these leaves with trainable=, or use method=ja.weight_search()."
        )
    return [bool(site.smooth) for site in sites]


def is_stepped(batch: Batch, params: Tree, site: int) -> bool:
    """Whether a step lies on every path from a site to the output."""
    net, pattern = batch.model.net, first_row(batch).patterns
    trace = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: net.trace(params, pattern)))
    offset = jax.tree.leaves(trace.pre_activations)[site]
    return not dataflow.has_derivative(
        lambda offset: net.respond(params, pattern, trace, site, offset), offset
    )
