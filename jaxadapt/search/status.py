"""Why a restart ended."""

import enum

from jaxadapt import storage
from jaxadapt.storage.pickles import moved


class Status(enum.IntEnum):
    """Why a restart ended. Without ``patience``, `STALLED` and `FLAT` only label the end."""

    TARGET = 0
    """The loss reached ``target``."""
    BUDGET = 1
    """``steps`` or ``max_evaluations`` ran out."""
    STALLED = 2
    """The loss stopped falling."""
    FLAT = 3
    """No trial changed the loss, so the start is returned."""
    DIVERGED = 4
    """The loss is not finite, or falls without bound."""
    INVALID = 5
    """The input was bad, under ``jit``, where no error can be raised."""
    INFEASIBLE = 6
    """No trial met the constraints."""


storage.register(Status, "Status")
moved("jaxadapt.running.status", Status=Status)

RUNNING = -1

ADVICE = {
    Status.TARGET: "reached the target.",
    Status.BUDGET: "used the whole budget. More steps may do better.",
    Status.STALLED: (
        "stopped improving. This may be the minimum; if not, try more restarts, or float64 "
        "(jax.enable_x64) in case rounding hides the changes of the loss."
    ),
    Status.FLAT: (
        "no trial changed the loss, so the start is returned. Check that the loss depends on the "
        "parameters, or try a larger step_size."
    ),
    Status.DIVERGED: (
        "the loss is not finite, or has no lower bound. Check its sign, set bounds, or lower the "
        "learning rate."
    ),
    Status.INVALID: "the input was bad. Make the same call outside jit to see why.",
    Status.INFEASIBLE: (
        "no trial was feasible, unless it all but stayed where it was. A random step never meets "
        "an equality: compute one parameter from the others, or normalise them in the objective."
    ),
}
WORSE_ADVICE = (
    "used the whole budget, and ended with a higher loss than at the start. Try a smaller learning "
    "rate or step_size."
)
UNMOVED_ADVICE = (
    "used the whole budget, and the loss is where it started. Unless the start is a minimum or the "
    "run was very short, try another learning rate or step_size, or more restarts."
)
VALIDATION_ADVICE = {
    Status.STALLED: "the validation loss stopped falling, and the weights at its lowest are kept."
}
