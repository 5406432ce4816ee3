"""What a large study costs: in time, in memory, in its summary, and with checkpoints.

`coverage` simulates how often the interval of a mean rank holds the truth.

Peak memory is that of the whole process, so run one section at a time to read it.
"""

import functools
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from scipy import stats

import jaxadapt as ja
from benchmarks import timing
from benchmarks.tasks import parity
from jaxadapt.runtime.checkpoints import Checkpoint
from jaxadapt.studies.statistics import bounded_mean

KEY = jax.random.key(0)
PARITY = parity()
SEARCH = functools.partial(ja.minimize, objective=PARITY.loss, start=PARITY.start)


def study(seeds, steps, settings=12, **options):
    methods = {"search": ja.grid(ja.weight_search, step_size=np.geomspace(0.01, 1, settings))}
    task = functools.partial(SEARCH, steps=steps, **options)
    return ja.study(KEY, task, methods, seeds=seeds)


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB"


def large(seeds=10_000, steps=1000):
    # No run meets this target, so all take every step and the summary has its rates to work out.
    study(64, 1, target=0)
    seconds, found = timing.clock(lambda: study(seeds, steps, target=0))
    yield f"study of {seeds:,} seeds x 12 settings x {steps:,} steps", timing.duration(seconds)
    yield "its summary", timing.duration(timing.clock(found.summary)[0])
    yield "its rows", timing.duration(timing.clock(lambda: len(found.rows()))[0])
    yield "peak memory", peak_memory()
    plain, _ = timing.clock(lambda: SEARCH(KEY, steps=steps, restarts=12 * seeds, target=0))
    yield "plain minimize of that size", timing.duration(plain)
    yield "study over plain minimize", f"{seconds / plain:.2f}x"


def million(seeds=10**6, steps=50):
    study(1000, 1, 1)
    tenth = timing.measure(lambda: len(study(seeds // 10, steps, 1).seeds), 2).warm
    yield f"{seeds // 10:,} seeds x {steps} steps", timing.duration(tenth)
    whole, _ = timing.clock(lambda: study(seeds, steps, 1))
    yield f"{seeds:,} seeds x {steps} steps", f"{timing.duration(whole)}, {whole / tenth:.1f}x"
    yield "peak memory", peak_memory()


def checkpoints(seeds=1000, steps=10_000):
    """Writes stop the run, so their own clock is a steadier measure than two noisy totals."""
    study(64, 1)
    writes, ends, write = [], [time.perf_counter()], Checkpoint.write

    def timed_write(*arguments):
        writes.append(timing.clock(lambda: write(*arguments))[0])
        ends.append(time.perf_counter())

    Checkpoint.write = timed_write
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint")
            seconds, _ = timing.clock(lambda: study(seeds, steps, checkpoint=path))
            size = path.stat().st_size
    finally:
        Checkpoint.write = write
    plain, _ = timing.clock(lambda: study(seeds, steps))
    yield f"{12 * seeds:,} runs x {steps:,} steps", timing.duration(plain)
    yield f"with a checkpoint of {size / 2**20:.1f} MiB", timing.duration(seconds)
    yield f"share of that in its {len(writes)} writes", f"{sum(writes) / seconds:.1%}"
    yield "longest wait for a write", timing.duration(np.diff(ends).max())


def coverage(studies=4000):
    """Normal losses on 3 tasks, half of whose variance they share, with means a gap apart.

    The best cell fails on all the tasks of some seeds. Its true mean rank has a closed form.
    """
    rng = np.random.default_rng(0)
    for seeds in (5, 20, 100):
        shares = []
        for cells, gap, failures in itertools.product((2, 10), (0, 0.5, 5), (0, 0.05)):
            means = gap * np.arange(cells)
            own, common = (rng.normal(size=(studies, tasks, seeds, cells)) for tasks in (3, 1))
            losses = means + (own + common) / np.sqrt(2)
            ranks = 1 + np.sum(losses[..., 1:] < losses[..., :1], axis=-1).mean(1)
            ranks[rng.random(ranks.shape) < failures] = cells
            truth = cells - (1 - failures) * stats.norm.cdf(means[1:] / np.sqrt(2)).sum()
            _, low, high = np.transpose([bounded_mean(one, 1, cells) for one in ranks])
            shares.append(np.mean((low <= truth) & (truth <= high)))
        spread = f"{min(shares):.1%} to {max(shares):.1%}, median {np.median(shares):.1%}"
        yield f"{seeds} seeds, {len(shares)} cases of {studies:,} studies", spread


def main(argv=None):
    sections = {"large": large, "million": million, "checkpoints": checkpoints}
    sections["coverage"] = coverage
    chosen = timing.options(__doc__, sections, argv)
    for name in chosen.sections:
        small = {"studies": 20} if name == "coverage" else {"seeds": 200, "steps": 10}
        timing.table((name, "measured"), sections[name](**(small if chosen.quick else {})))


if __name__ == "__main__":
    main()
