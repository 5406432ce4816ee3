"""Checks, before training, that a method's update can reach every trained leaf."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxadapt.engines.jaxpr import dataflow, snapshot
from jaxadapt.networks.batch import Batch
from jaxadapt.networks.losses import Loss
from jaxadapt.networks.taps import RecordingTap, Tap
from jaxadapt.trees import Tree


class Unreachable(ValueError):
    """A method's update cannot reach some of the trained leaves."""


def _names(batch: Batch, leaves: frozenset[int]) -> str:
    return ", ".join(f"params{batch.model.partition.names[leaf]}" for leaf in sorted(leaves))


def check_gradient_exists(batch: Batch, point: Tree) -> None:
    """Raise if a step or a callback stands between a trained leaf and the loss."""
    model, row = batch.model, batch.first_row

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
    elif (smooth := model.net.is_smooth()) is not None:
        obstacle = "" if smooth else "the activation"
    else:
        found = dataflow.join(*dataflow.sources(forward, point))
        if cut_off := frozenset(range(len(model.partition.names))) - found.smooth:
            obstacle = f"the path from {_names(batch, cut_off)}"
    if obstacle:
        raise ValueError(
            f"backprop cannot work here: {obstacle} has no gradient. "
            "Leave method out, or use ja.hybrid() or ja.neuron_search(), which need none."
        )


def checked_for_hybrid(batch: Batch, loss: Callable[[Tree], Array], point: Tree) -> Callable:
    """The loss, traced once. Raises if a hard piece that is not searched cuts a leaf off."""
    program, _ = snapshot.trace(loss, point)
    [found], leaves = dataflow.follow(program), frozenset(range(len(jax.tree.leaves(point))))
    faults = {
        "pass a step, a comparison or a callback that hangs from no tap": (
            found.stepped - found.smooth | found.refused
        ),
        "do not reach the loss": leaves - found.stepped - found.smooth,
    }
    if listed := _listed(batch, faults):
        raise Unreachable(
            f"hybrid cannot train this network: {listed}. Call rho = tap(rho) just before each "
            "hard activation or wrap it in ja.searched, round weights with ja.quantise, freeze "
            "these leaves with trainable=, or use method=ja.weight_search()."
        )
    return lambda point: jaxpr_as_fun(program)(*jax.tree.leaves(point))[0]


def _listed(batch: Batch, faults: dict[str, frozenset[int]]) -> str:
    return "; ".join(f"{_names(batch, some)} {fault}" for fault, some in faults.items() if some)


def feeding_leaves(batch: Batch, point: Tree) -> list[frozenset[int]]:
    """For each site, the trained leaves that feed it. Raises if the taps miss a leaf."""
    model, pattern = batch.model, batch.first_row.patterns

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
    if listed := _listed(batch, faults):
        raise Unreachable(
            f"neuron search cannot train this network: {listed}. Call rho = tap(rho) "
            "just before each activation and on the output, round weights with ja.quantise, "
            "freeze these leaves with trainable=, or use method=ja.weight_search()."
        )
    return [site.smooth for site in sites]


def is_stepped(batch: Batch, params: Tree, site: int) -> bool:
    """Whether a step lies on every path from a site to the output."""
    net, pattern = batch.model.net, batch.first_row.patterns
    trace = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: net.trace(params, pattern)))
    offset = jax.tree.leaves(trace.pre_activations)[site]
    program, _ = snapshot.trace(lambda o: net.respond(params, pattern, trace, site, o), offset)
    return not dataflow.join(*dataflow.follow(program, searched=False)).smooth
