"""The space that `minimize` and `ask_tell` search: a pytree as one vector, with bounds and scales.

Rejecting, clipping and reflecting trials all stall short of an optimum on a bound. So the search
runs on an unbounded vector that is folded into the box: unchanged in the middle, and along a
parabola near each bound, which makes an optimum there as smooth as any other. An integer is a
real coordinate that is rounded, in a box half a unit wider on each side.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.arguments import check_partition
from jaxadapt.core import Start
from jaxadapt.engines.jaxpr.snapshot import Snapshot, snapshot
from jaxadapt.tasks.data import cast
from jaxadapt.tasks.searchable import searched_part
from jaxadapt.trees import (
    Partition,
    Parts,
    Tree,
    is_traced,
    kind_of,
    pytree,
    ravel,
    shapes,
    spread,
    static,
    working_dtype,
)

KEY = jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))
_WIDEST = 1e3  # Times the start's size. Bounds wider than this may only stand for no bounds.


class Box(NamedTuple):
    """Bounds on a vector; either side may be infinite."""

    low: Array
    high: Array

    def _margins(self, unit: Array | float) -> tuple[Array, ...]:
        half = (self.high - self.low) / 2
        sizes = (jnp.where(jnp.isfinite(side), abs(side), 0) for side in self)
        return tuple(
            jnp.where(half > 0, jnp.minimum(half, jnp.maximum(size, unit) / 2), 1) for size in sizes
        )

    def fold(self, vector: Array, unit: Array | float) -> Array:
        """The point of the box that any vector stands for."""
        below, above = self._margins(unit)
        floor, ceiling = self.low - below, self.high + above
        period = 2 * (ceiling - floor)

        def bounced(overshoot: Array) -> Array:
            overshoot = jnp.where(
                overshoot < period, overshoot, overshoot - period * jnp.floor(overshoot / period)
            )
            return jnp.minimum(overshoot, period - overshoot)

        vector = jnp.where(
            vector < floor,
            floor + bounced(floor - vector),
            jnp.where(vector > ceiling, ceiling - bounced(vector - ceiling), vector),
        )
        up, down = vector - floor, ceiling - vector
        vector = jnp.where(up < 2 * below, self.low + up * (up / (4 * below)), vector)
        vector = jnp.where(down < 2 * above, self.high - down * (down / (4 * above)), vector)
        return jnp.clip(vector, self.low, self.high)

    def unfold(self, point: Array, unit: Array | float) -> Array:
        """A vector that `fold` takes to this point of the box."""
        below, above = self._margins(unit)
        up, down = point - self.low, self.high - point
        point = jnp.where(up < below, self.low - below + 2 * below * jnp.sqrt(up / below), point)
        return jnp.where(
            down < above, self.high + above - 2 * above * jnp.sqrt(down / above), point
        )


class Context(NamedTuple):
    """One restart's constants."""

    frozen: Tree
    anchor: tuple[Array, Array] | None
    """The start as a vector and as a point of the box, so that folding returns it exactly."""


@pytree
class Space:
    """Where to start, and where the search may go."""

    initial: Parts | Snapshot
    """Here the free part is always one vector, so that many leaves cost no more than one."""
    box: Box | None
    scale: Array | None
    unscaled: Any
    """Where ``scale`` is only the default; ``None`` if there is no box to set a better one."""
    outline: Partition = static()
    """The partition, without the objects that only the user's functions need."""

    @property
    def fault_messages(self) -> tuple[str, ...]:
        """What can be wrong with each leaf."""
        return tuple(
            message.format(f"start{name}")
            for name in self.outline.names
            for message in (
                "bounds for {} have low above high, or are NaN",
                "scale for {} must be positive and finite",
                "{} holds NaN or inf; start from finite values",
                "{} lies outside its bounds; move it inside, for instance with jnp.clip",
            )
        )

    @property
    def _unit(self) -> Array | float:
        return 1.0 if self.scale is None else self.scale

    def _each(self, of_leaf: Callable[[Any], Any]) -> Any:
        """A value for each coordinate, from its leaf's shape and dtype; or one, if all agree."""
        leaves = self.outline.free_shapes
        values = np.array([of_leaf(leaf) for leaf in leaves])
        same = (values == values[0]).all()
        return values[0] if same else np.repeat(values, [leaf.size for leaf in leaves])

    @property
    def _whole(self) -> np.ndarray | None:
        flags = self._each(lambda leaf: kind_of(leaf) != "f")
        size = sum(leaf.size for leaf in self.outline.free_shapes)
        return np.broadcast_to(flags, size) if flags.any() else None

    @property
    def _outer(self) -> Box:
        """The box that vectors are folded into."""
        assert self.box is not None
        if self._whole is None:
            return self.box
        margin = (self._whole / 2).astype(self.box.low.dtype)
        return Box(self.box.low - margin, self.box.high + margin)

    def geometry(self, context: Context) -> dict[str, Any]:
        """The fields of a `Problem` that describe its coordinates."""
        if context.anchor is None:
            return {"scale": self.scale}
        half = self._outer.high / 2 - self._outer.low / 2
        scale = jnp.where(half > 0, jnp.minimum(half, self._unit), self._unit)
        sets = jnp.isfinite(half) & (half > 0) & self.unscaled
        span = jnp.minimum(half, _WIDEST * jnp.maximum(abs(context.anchor[1]), 1))
        return {"scale": scale, "span": jnp.where(sets, span, scale), "whole": self._whole}

    def without_start(self) -> Space:
        """Only the geometry."""
        return dataclasses.replace(self, initial=(None, None))

    def start(self, key: Array) -> Start:
        """One restart's start."""
        free, frozen = self.initial(key) if isinstance(self.initial, Snapshot) else self.initial
        point = jnp.asarray(free)
        low, high = self.box or (jnp.full_like(point, -jnp.inf), jnp.full_like(point, jnp.inf))
        # The bounds were rounded inwards, so a start on one may be just outside.
        slack = abs(point) * self._each(_rounding).astype(point.dtype)
        checks = (
            ~(low <= high),
            ~jnp.broadcast_to(jnp.isfinite(self._unit) & (self._unit > 0), point.shape),
            ~jnp.isfinite(point),
            (point + slack < low) | (point - slack > high),
        )
        ends = np.cumsum([0, *(leaf.size for leaf in self.outline.free_shapes)], dtype=np.int32)
        first = jnp.stack([jnp.where(bad.any(), bad.argmax(), -1) for bad in checks])
        first = first.astype(np.int32)[None]  # Of each kind, only the first fault is reported.
        faults = jnp.ravel((first >= ends[:-1, None]) & (first < ends[1:, None]))
        if self.box is None:
            return Start((point, frozen), point, Context(frozen, None), faults)
        inside = jnp.clip(point, low, high)
        vector = self._outer.unfold(inside, self._unit)
        context = Context(frozen, (vector, inside))
        return Start(self.parts(context, vector), vector, context, faults)

    def parts(self, context: Context, vector: Array) -> Parts:
        """The user's parameters that a vector stands for."""
        if self.box is not None and context.anchor is not None:
            first, start = context.anchor
            vector = jnp.where(vector == first, start, self._outer.fold(vector, self._unit))
            if self._whole is not None:
                vector = jnp.where(self._whole, jnp.clip(jnp.round(vector), *self.box), vector)
        largest = self._each(_largest).astype(vector.dtype)
        if (largest < jnp.finfo(vector.dtype).max).any():  # Or a cast to a leaf could overflow.
            vector = jnp.clip(vector, -largest, largest)
        return vector, context.frozen


def _rounding(leaf: Any) -> float:
    return float(jnp.finfo(leaf.dtype).eps) if kind_of(leaf) == "f" else 0.0


def _largest(leaf: Any) -> float:
    """An integer's box already fits its dtype."""
    return float(jnp.finfo(leaf.dtype).max) if kind_of(leaf) == "f" else np.inf


def flatten(partition: Partition, tree: Tree) -> Parts:
    """A tree's free part as one vector, joined on the host if it is known, and its frozen part."""
    free, frozen = partition.split(tree)
    if is_traced(free):
        return ravel(free), frozen
    dtype = working_dtype(free)
    return np.concatenate([np.asarray(x, dtype).ravel() for x in jax.tree.leaves(free)]), frozen


def make_space(
    start: Tree | Callable[[Array], Tree], bounds: tuple[Tree, Tree] | None, scale: Tree
) -> tuple[Space, Partition, Parts]:
    """The space, the start's partition, and the shapes of its two parts."""
    if bounds is not None and (not isinstance(bounds, tuple | list) or len(bounds) != 2):
        raise ValueError(
            "bounds must be a pair (low, high), each a number, None or a pytree like the start, "
            'such as ({"a": 0, "b": 1}, {"a": 5, "b": 9})'
        )
    found: list[tuple[Partition, Parts]] = []

    def split(tree: Tree) -> Parts:
        partition = searched_part(tree, bounds)
        check_partition(partition, "start")
        parts = flatten(partition, tree)
        found.append((partition, shapes(parts)))
        return parts

    is_function = callable(start) and (
        isinstance(start, jax.tree_util.Partial) or jax.tree_util.all_leaves([start])
    )
    initial = (
        snapshot(lambda key: split(start(key)), KEY, name="start") if is_function else split(start)
    )
    partition, like = found[0]
    box = unscaled = None
    if bounds is not None:
        if all(map(_is_interval, bounds)) and not isinstance(partition.like, type(bounds[0])):
            raise ValueError(
                f"bounds={bounds} could be (low, high) or an interval for each parameter; give low "
                "and high as arrays, such as (np.array([0, 0]), np.array([1, 5]))"
            )
        low = _vector(bounds[0], partition, "bounds", -np.inf)
        high = _vector(bounds[1], partition, "bounds", np.inf)
        box = Box(*_inwards(low, high, partition))
        given = partition.pick(spread(scale, partition.structure, "scale"))
        sizes = [leaf.size for leaf in partition.free_shapes]
        unscaled = np.repeat([value is None for value in given], sizes)
    dtype = working_dtype(partition.like)
    if scale is not None:
        scale = cast(_vector(scale, partition, "scale", 1.0), dtype)
    return Space(initial, box, scale, unscaled, partition.without_objects()), partition, like


def _is_interval(side: Any) -> bool:
    """Whether this reads as SciPy's ``(min, max)`` for one parameter."""
    if not isinstance(side, tuple | list) or len(side) != 2:
        return False
    if not all(end is None or isinstance(end, numbers.Real) for end in side):
        return False
    return None in side or side[0] < side[1]


def _vector(values: Tree, partition: Partition, argument: str, default: float) -> Any:
    """A value for each searched number. ``None`` means ``default``."""
    xp: Any = jnp if is_traced(values) else np
    leaves = partition.pick(spread(values, partition.structure, argument))
    pieces = []
    for value, like, name in zip(leaves, partition.free_shapes, partition.names, strict=True):
        try:
            array = xp.asarray(default if value is None else value, float)
            pieces.append(xp.broadcast_to(array, like.shape).ravel())
        except TypeError, ValueError:
            raise ValueError(
                f"{argument} for start{name} must be a number or have the shape {like.shape}"
            ) from None
    return xp.concatenate(pieces)


def _inwards(low: Any, high: Any, partition: Partition) -> tuple[Any, Any]:
    """Round bounds to each leaf's dtype, never outwards, so that a cast point stays inside."""
    xp: Any = jnp if is_traced((low, high)) else np
    dtype = working_dtype(partition.like)
    ends = np.cumsum([like.size for like in partition.free_shapes])[:-1]

    def upwards(side: Any, sign: int) -> Any:
        pieces = []
        for exact, like in zip(xp.split(side, ends), partition.free_shapes, strict=True):
            if kind_of(like) != "f":
                info, exact_up_to = np.iinfo(like.dtype), 2.0 ** np.finfo(dtype).nmant
                least = max(info.min if sign > 0 else -info.max, -exact_up_to)
                pieces.append(xp.maximum(xp.ceil(exact), least).astype(dtype))
                continue
            near = exact.astype(like.dtype)
            above = xp.nextafter(near, xp.asarray(np.inf, like.dtype))
            pieces.append(xp.where(near.astype(exact.dtype) < exact, above, near).astype(dtype))
        rounded, tiny = xp.concatenate(pieces), np.finfo(dtype).tiny
        return xp.where((rounded > 0) & (rounded < tiny), tiny, rounded)  # XLA reads these as zero.

    with np.errstate(all="ignore"):
        inner_low, inner_high = upwards(low, 1), -upwards(-high, -1)
    # Between equal bounds there may be no number of the dtype at all.
    inner_low = xp.where(low <= high, xp.minimum(inner_low, inner_high), np.inf)
    return inner_low, xp.where(low <= high, inner_high, -np.inf)
