"""When a walk has stalled, and what follows it.

Progress is judged once in each window of trials. A descent ends if it has converged, if it could
not catch up with the record at its present pace, or if it is old and slow. Then the search begins
afresh near the start, with wide steps. Slow is not always stuck, so a record that was cut short is
taken up again after each attempt that fails to beat it, each time for twice as long.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.core import Scored
from jaxadapt.engines import branches
from jaxadapt.methods.weights import descent, jumps, scores
from jaxadapt.methods.weights.covariance import Full
from jaxadapt.methods.weights.descent import Walk

_WINDOW = 10  # Trials for each of n + 5 parameters: a sphere's loss falls a hundredfold in one.
_FEWEST_ROUNDS = 8  # In a window, however many trials a round has.
_CATCH_UP = 3  # Windows in which a descent must be on course to reach the record.
_SLOW = 0.03  # A gain in one window, as a share of the loss. Stuck networks gain less.
_YOUTH = 30, 60  # Trials for each number of a diagonal or a full shape, before any is called slow.
_IDLE, _SPREAD = 4, 45  # A population ends after 4 idle windows, or 45 deviations off the record.
_RADII = 0.4, 1.2, 0.13  # The step sizes of successive attempts, as shares of the extent.
_LONGEST_WAIT = 2**29  # Twice this fits in 32 bits.


class Course(NamedTuple):
    """What outlasts a walk."""

    unfinished: Array
    """Whether the descent that set the record was still improving when it ended."""
    wait: Array
    """The age before which it is not slow when it is taken up again."""
    attempts: Array
    resumed: Array
    populous: Array
    """Whether the walk is a `population`."""
    swept: Array
    """Whether the walk has had its jumps for converging, and has gained nothing since."""
    mark: Array
    """The walk's loss when the window began."""
    idle: Array
    """How many windows in a row brought no gain."""


def begin(walk: Walk) -> Course:
    """The course before the first descent."""
    no, zero = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    wait = zero + _youth(walk)
    return Course(no, wait, zero, no, no, no, walk.loss, zero)


def has_population(walk: Walk) -> bool:
    """Whether a fresh attempt opens with a population, which a cheap step cannot afford."""
    return isinstance(walk.shape, Full) and len(walk.trends) > 0


def _window(walk: Walk) -> int:
    return _WINDOW * (walk.point.size + 5)


def _youth(walk: Walk) -> int:
    trials = _YOUTH[isinstance(walk.shape, Full)] * jax.tree.leaves(walk.shape)[0].size
    return min(2 * _window(walk) + trials, _LONGEST_WAIT)


class Verdict(NamedTuple):
    """What a walk does next. If none of these holds, it goes on."""

    sweeps: Array
    settles: Array
    """A population hands its centre and its shape to a descent."""
    resumes: Array
    afresh: Array


def review(
    course: Course, walk: Walk, record: Scored, time: Array, width: int
) -> tuple[Course, Verdict]:
    """Judge the walk, if a window ends with the ``width`` trials that began at ``time``."""
    due = (time + width) % max(_window(walk), _FEWEST_ROUNDS * width) < width
    goes_on = Verdict(*(jnp.zeros((), bool),) * 4)
    return branches.when(due, lambda: _judge(course, walk, record.loss), (course, goes_on))


def _judge(course: Course, walk: Walk, record: Array) -> tuple[Course, Verdict]:
    progress = scores.judge(course.mark, walk.loss)
    gain, gap, leads = -progress.rise, walk.loss - record, walk.loss <= record
    idle = jnp.where(progress.level, course.idle + 1, 0)

    descending = walk.jumps.owed < 1  # A window of jumps says nothing of the descent's pace.
    converged = progress.level & descending
    sweeps = ~course.populous & converged & leads & ~course.swept
    old = walk.age >= jnp.where(course.resumed, course.wait, _youth(walk))
    slow = old & descending & (gain < _SLOW * abs(walk.loss))
    ends = ~course.populous & ~sweeps & (converged | slow | (_CATCH_UP * gain < gap))
    resumes = ends & ~leads & course.unfinished
    afresh = ends & ~resumes
    settles = course.populous & ((idle >= _IDLE) | (_SPREAD * walk.rises.deviation < gap))

    course = Course(
        unfinished=jnp.where(ends & leads, ~progress.level, course.unfinished),
        wait=jnp.where(resumes, jnp.minimum(2 * course.wait, _LONGEST_WAIT), course.wait),
        attempts=course.attempts + afresh.astype(jnp.int32),
        resumed=jnp.where(ends, resumes, course.resumed),
        populous=course.populous & ~settles | afresh & has_population(walk),
        swept=sweeps | course.swept & progress.level & ~ends,
        mark=jnp.where(ends | settles, descent.unscored(record), walk.loss),
        idle=jnp.where(ends, 0, idle),
    )
    return course, Verdict(sweeps, settles, resumes, afresh)


def follow(
    verdict: Verdict, course: Course, walk: Walk, start: Array, record: Scored, extent: Array
) -> Walk:
    """The same walk, or the next."""
    sweeps, settles, resumes, afresh = verdict
    turn = (course.attempts + len(_RADII) - 1) % len(_RADII)
    radius = sum(r * (turn == k).astype(extent.dtype) for k, r in enumerate(_RADII))
    following = descent.begin(
        jnp.where(afresh, start, jnp.where(resumes, record.point, walk.point)),
        jnp.where(resumes, record.loss, descent.unscored(walk.loss)),
        jnp.where(settles, walk.step_size, radius * extent),
        type(walk.shape),
        len(walk.trends),
    )
    owing = optax.tree.where(sweeps, jumps.sweep(walk.jumps, walk.point.size), walk.jumps)
    new = optax.tree.where(settles | resumes | afresh, following, walk._replace(jumps=owing))
    return new._replace(
        point=following.point, shape=optax.tree.where(resumes | afresh, following.shape, walk.shape)
    )
