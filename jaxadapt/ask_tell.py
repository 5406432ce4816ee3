"""`ask_tell`: a search of objectives that JAX cannot trace."""

import functools
from collections.abc import Callable

from jax import Array

from jaxadapt.arguments import whole_number
from jaxadapt.core import BlackBox
from jaxadapt.methods.weights.search import weight_search
from jaxadapt.runtime.ask_tell import AskTell
from jaxadapt.runtime.options import check_method
from jaxadapt.tasks.space import make_space
from jaxadapt.trees import Tree

MAX_CANDIDATES = 2**16


def ask_tell(
    start: Tree | Callable[[Array], Tree],
    method: BlackBox = weight_search(),
    bounds: tuple[Tree, Tree] | None = None,
    *,
    scale: Tree = None,
    candidates: int | None = None,
    noisy: bool = False,
) -> AskTell:
    """Weight search that you drive: ask for a point, evaluate it any way you like, tell the loss.

    Args:
        start: As in `minimize`.
        method: As in `minimize`.
        bounds: As in `minimize`.
        scale: As in `minimize`.
        candidates: Ask for this many points at a time, for parallel simulators. Each searched leaf
            then has a leading axis, and ``tell`` takes as many losses.
        noisy: Set this if the same point can give different losses, or one lucky draw will block
            all progress. The candidates (2 by default) then come in mirrored pairs. Evaluate a
            round's candidates with the same seed, and take a new seed for each round.

    >>> search = ja.ask_tell(np.zeros(3), bounds=(-1, 1))
    >>> state = search.init(jax.random.key(0))
    >>> for _ in range(500):
    ...     state = search.tell(state, np.sum((search.ask(state) - [0.5, 2, -2]) ** 2))
    >>> np.allclose(state.params, [0.5, 1, -1], atol=1e-2)
    True
    """
    if isinstance(method, tuple | list):
        raise TypeError("the second argument of ask_tell is the method; write bounds=(low, high)")
    checked = check_method(method)
    if not isinstance(checked, BlackBox):
        raise TypeError("ask_tell needs a ja.BlackBox, such as ja.weight_search()")
    if getattr(checked, "feasible", None) is not None:
        raise ValueError("ask_tell takes no feasible set: tell it a loss of inf for such a point")
    remake = functools.partial(
        ask_tell, start, method, bounds, scale=scale, candidates=candidates, noisy=noisy
    )
    if noisy or candidates is not None:
        candidates = whole_number(
            2 if candidates is None else candidates, "candidates", 1 + bool(noisy), MAX_CANDIDATES
        )
    space, partition, _ = make_space(start, bounds, scale)
    return AskTell(space, partition, checked, candidates, bool(noisy), remake)
