"""Patterns and targets as users hold them: of unequal lengths, masked, or one for a sequence.

All come down to dense arrays, and a flag for each target that says whether it counts.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxadapt.networks import padding
from jaxadapt.networks.base import Network
from jaxadapt.networks.batch import Model
from jaxadapt.networks.losses import Loss
from jaxadapt.tasks import data
from jaxadapt.tasks.data import Checks, squeezed
from jaxadapt.trees import is_traced


class Samples(NamedTuple):
    """Dense patterns and targets, in the user's dtypes."""

    x: Any
    y: Any
    lengths: Any = None
    """The ticks of each sequence, if any is padded."""
    counted: Any = None
    """Which numbers of ``y`` count; after `align`, which targets do. ``None`` if all."""


def read(net: Network, x: Any, y: Any, prefix: str = "") -> Samples:
    """Pad what is ragged, and take the mask off the targets. ``prefix`` begins their names."""
    x, y, lengths = padding.listed(x), padding.listed(y), None
    if net.sequential and padding.is_ragged(x):
        x, lengths = padding.pad(x, f"{prefix}x")
    if net.sequential and padding.is_ragged(y):
        y, given = padding.pad(y, f"{prefix}y")
        ticks = data.patterns(net, x, f"{prefix}x").shape[1] if lengths is None else lengths
        _check_lengths(np.broadcast_to(ticks, len(x)), given, prefix)
    y, counted = _stacked(y, f"{prefix}y"), None
    if lengths is not None and y.shape[1:2] not in ((), (1,), x.shape[1:2]):
        y = y[:, None]  # An axis of one tick says that a target is for the whole sequence.
    if np.ma.is_masked(y):
        y, counted = np.ma.filled(y, 0), ~np.ma.getmaskarray(y)
    if net.sequential and np.ma.is_masked(x) and x.ndim > 1:  # Masked last ticks are padding.
        ends = _ends(~np.ma.getmaskarray(x).reshape(*x.shape[:2], -1).all(-1))
        lengths = ends if lengths is None else np.minimum(ends, lengths)
        x = padding.repeat_last(x, lengths, x.shape[1])
    x, y = data.patterns(net, x, f"{prefix}x"), data.as_array(y, f"{prefix}y")
    return Samples(x, y, lengths, counted)


def _stacked(value: Any, name: str) -> Any:
    """As an array that keeps the masks of its rows."""
    if np.ma.isMaskedArray(value):
        return value
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        return np.ma.stack(value)
    return data.as_array(value, name)


def _check_lengths(ticks: np.ndarray, targets: np.ndarray, prefix: str) -> None:
    if len(ticks) != len(targets):
        raise ValueError(f"{prefix}y has {len(targets)} sequences, but {prefix}x has {len(ticks)}")
    if (wrong := np.flatnonzero(ticks != targets)).size:
        raise ValueError(
            f"sequence {wrong[0]} has {ticks[wrong[0]]} ticks in {prefix}x and {targets[wrong[0]]} "
            f"in {prefix}y; give a target for each tick, or one for each sequence"
        )


def _ends(flags: Any) -> Any:
    """The length of each row up to its last true flag; all of it, if there is none."""
    return (flags.shape[1] - flags[:, ::-1].argmax(1)).astype(np.int32)


def align(
    model: Model, output: tuple[int, ...], given: Samples, checks: Checks, prefix: str = ""
) -> Samples:
    """Give each output a valid target, and say which of those count.

    Targets of a wrong shape are left as they are, for the loss's own checks to refuse.
    """
    x, y, lengths, counted = given
    net, name = model.net, f"{prefix}y"
    if lengths is not None and output[:1] != x.shape[1:2]:
        raise ValueError(
            f"unequal lengths need an output of shape (ticks, outputs), but for {x.shape[1]} ticks "
            f"the network gives {output}. One target for a sequence scores its last tick, so pool "
            "with a running sum, such as jnp.cumsum(outputs, 0)."
        )
    whole = net.sequential and _is_for_whole(model, output, y, name)
    if y.shape[:1] != x.shape[:1] or (not whole and lengths is None and counted is None):
        return Samples(x, y)
    if net.sequential and not whole and not _is_for_each_tick(model, output, y.shape[1:]):
        return Samples(x, y)
    xp: Any = jnp if is_traced(given) else np
    places = (len(y), 1 if whole else output[0]) if net.sequential else (len(y),)
    y = xp.asarray(y).reshape(*places, *_target_shape(model, output, y.shape[1:], whole))
    if counted is None:
        counted = np.ones(places, bool)
    else:
        message = (
            f"{name} has a target in row {{row}} that is partly masked; mask all of it or none"
        )
        counted = counted.reshape(*places, -1)
        checks.rows(counted, lambda _, flags: flags.all(-1) == flags.any(-1), message)
        counted = counted.all(-1)
    if net.sequential:
        ticks = output[0]
        ends = np.full(len(y), ticks, np.int32) if lengths is None else lengths
        message = (
            f"{prefix}x has no tick left to learn from in row {{row}} after warm_up={net.warm_up}"
        )
        checks.rows(ends, lambda _, ends: ends > net.warm_up, message)
        first = ends - 1 if whole else np.full(len(y), net.warm_up, np.int32)
        counted = counted & padding.within(ends, ticks) & ~padding.within(first, ticks)
        if net.recurrent:  # What follows the last target has no effect, so it is padding too.
            lengths = xp.where(counted.any(1), _ends(counted), ends)
        if lengths is not None:
            x = padding.repeat_last(x, lengths, x.shape[1])
    checks.rows(counted.any()[None], lambda _, some: some, f"every target of {name} is masked")
    valid = xp.broadcast_to(y, (*counted.shape, *y.shape[counted.ndim :]))[
        xp.unravel_index(counted.argmax(), counted.shape)
    ]
    flags = counted.reshape(*counted.shape, *(1,) * valid.ndim)
    return Samples(x, xp.where(flags, y, valid[(None,) * counted.ndim]), lengths, counted)


def _target_shape(
    model: Model, output: tuple[int, ...], shape: tuple[int, ...], whole: bool
) -> tuple[int, ...]:
    """The shape of one target, from that of a pattern's."""
    if not model.net.sequential:
        return shape
    if isinstance(model.loss, Loss):  # It ignores axes of length one.
        return (-1,) if len(output) < 3 else squeezed(shape)[not whole and output[0] > 1 :]
    return shape if whole and shape == output[1:] else shape[1:]


def _suits(loss: Loss, output: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    labels = loss.targets == "classes" and squeezed(shape) == squeezed(output[:-1])
    return labels or squeezed(shape) == squeezed(output)


def _is_for_each_tick(model: Model, output: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if isinstance(model.loss, Loss):
        return _suits(model.loss, output, shape)
    return shape[:1] == output[:1]


def _is_for_whole(model: Model, output: tuple[int, ...], y: Any, name: str) -> bool:
    """Whether ``y`` has one target for each sequence. If both would do, it has one a tick."""
    loss, shape = model.loss, y.shape[1:]
    if isinstance(loss, Loss):
        fits = _suits(loss, output[1:], shape)
    else:
        fits = shape[:1] in ((), (1,)) or shape == output[1:]
    if not fits or not _is_for_each_tick(model, output, shape):
        return fits
    if shape == output[1:] != (1,) and len(shape) == 1 and not is_traced(y):
        y = np.asarray(y)
        if (y.sum(1) == 1).all() or (y % 1).any():  # Unlike labels, one for each tick.
            raise ValueError(
                f"{name} has shape {y.shape}, and there are as many ticks as outputs. Pass "
                f"y[:, None] for one target a sequence, or y[..., None] for one a tick."
            )
    return shape[:1] == (1,) and output[0] > 1
