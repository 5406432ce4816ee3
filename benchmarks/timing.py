"""Clocks, options and Markdown tables for every benchmark."""

import argparse
import math
import statistics
import time
from typing import Any, NamedTuple

import jax

RACE_COLUMNS = ("race", "jaxadapt", "peer", "the peer at its best", "speed-up")


class Timing(NamedTuple):
    """Seconds for the first call, the median for later ones, and what the last returned."""

    cold: float
    warm: float
    result: Any


def clock(call):
    """The seconds that one call takes, waiting for the device, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def side_by_side(calls, repeats=3):
    """A `Timing` for each named call. They take turns, so a slow spell hits all alike."""
    cold = {name: clock(call)[0] for name, call in calls.items()}
    warm, results = {name: [] for name in calls}, {}
    for _ in range(repeats):
        for name, call in calls.items():
            seconds, results[name] = clock(call)
            warm[name].append(seconds)
    return {
        name: Timing(cold[name], statistics.median(warm[name]), results[name]) for name in calls
    }


def measure(call, repeats=3):
    """The `Timing` of one call."""
    return side_by_side({"": call}, repeats)[""]


def options(description, sections=(), argv=None):
    """Parse ``--quick``, and which of ``sections`` to run: by default, all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="toy sizes; the figures mean little")
    if sections:
        parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    chosen = parser.parse_args(argv)
    if sections:
        if unknown := set(chosen.sections) - set(sections):
            parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(sections)}")
        chosen.sections = chosen.sections or list(sections)
    return chosen


def run_sections(description, sections, argv=None):
    """Call each chosen one of ``sections``, which are functions of ``quick``."""
    chosen = options(description, sections, argv)
    for name in chosen.sections:
        sections[name](chosen.quick)


def figure(value):
    """Three significant digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value or 1)))}f}"


def duration(seconds):
    """Seconds in words. Infinity stands for a goal that was never met."""
    if math.isinf(seconds):
        return "not reached"
    return f"{figure(seconds * 1000)} ms" if seconds < 1 else f"{figure(seconds)} s"


def race(name, ours, theirs, setting, show=duration):
    """A row under `RACE_COLUMNS`, from the seconds that each side took."""
    ratio = f"{figure(theirs / ours)}x" if math.isfinite(ours + theirs) else ""
    return name, show(ours), show(theirs), setting, ratio


def table(columns, rows):
    """Print a Markdown table, each row as soon as it is made."""
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
