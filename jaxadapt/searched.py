"""`searched`: a derivative, found by trials, for a function that has none."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.arguments import number, whole_number
from jaxadapt.engines.jaxpr.guards import Guarded
from jaxadapt.engines.jaxpr.snapshot import UNTRACEABLE
from jaxadapt.pieces import primitive
from jaxadapt.trees import Tree, is_floating

_NOT_JAX = (
    "JAX cannot trace the function in ja.searched: write it in jax.numpy, with jnp.where in place "
    "of `if`, or wrap NumPy code in ja.on_host"
)


@dataclasses.dataclass(frozen=True)
class Searched:
    """See `searched`."""

    function: Callable[..., Tree]
    ndim: int
    trials: int | None
    step_size: float | None

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Tree:
        """The function's values."""
        x = jnp.asarray(x)
        if x.ndim < self.ndim:
            raise ValueError(f"x has shape {x.shape}, but a block has ndim={self.ndim} axes")

        def block(x: jax.Array) -> Tree:
            results = self.function(x, *args, **kwargs)
            if not any(is_floating(jax.typeof(leaf)) for leaf in jax.tree.leaves(results)):
                raise TypeError(
                    "the function in ja.searched must return floats, since no derivative passes "
                    "through booleans or integers; end it with .astype(x.dtype)"
                )
            return results

        lead = x.ndim - self.ndim
        mapped: Callable[..., Tree] = block
        for _ in range(lead if self.ndim else 0):
            mapped = jax.vmap(Guarded(mapped))
        try:
            return primitive.apply(
                mapped, x, lead, trials=self.trials, step_size=self.step_size, check=not self.ndim
            )
        except UNTRACEABLE as error:
            raise TypeError(_NOT_JAX) from error
        except ValueError as error:
            if "truth value" in str(error):  # A Python `if` on a whole array.
                raise TypeError(_NOT_JAX) from error
            raise


def searched(
    function: Callable[..., Tree],
    ndim: int = 0,
    *,
    trials: int | None = None,
    step_size: float | None = None,
) -> Searched:
    """The same function, with a derivative that is found by trials. Use it under ``jax.grad``.

    Only this piece is searched, and the rest of the model is differentiated as usual. An array that
    the function takes or closes over keeps its derivative if it has one, as a codebook does, and is
    otherwise searched too, as a threshold is.

    Args:
        function: ``function(x, ...)``, in ``jax.numpy`` or from `on_host`. It may be noisy,
            from a key among its arguments or on the host.
        ndim: With 0 the function is elementwise, and is called on whole arrays. With k it is
            written for one block of the last k axes of x, may return any shape, and is mapped over
            the other axes.
        trials: The most extra calls for each block in one derivative, at least 2. By default an
            elementwise function gets 8; docs/local-search.md has the rest.
        step_size: The width of the trials. By default it follows the spread of x.

    >>> spike = ja.searched(lambda v: (v > 1).astype(v.dtype))
    >>> v = jnp.array([-2.0, 0.9, 1.1, 4.0])
    >>> spike(v).tolist(), (jax.grad(lambda v: spike(v).sum())(v) > 0).tolist()
    ([0.0, 0.0, 1.0, 1.0], [False, True, True, False])
    """
    if not callable(function):
        raise TypeError(
            f"searched takes a function, such as jnp.sign; got {reprlib.repr(function)}"
        )
    return Searched(
        function,
        whole_number(ndim, "ndim", 0),
        None if trials is None else whole_number(trials, "trials", 2),
        None if step_size is None else float(number(step_size, "step_size")),
    )
