"""Measurements as JSON files, and the comparison of two files."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxadapt.bench.measure import Measurement
from jaxadapt.bench.workloads import VERSION, Workload

_FORMAT = "jaxadapt bench"


class Timed(NamedTuple):
    """What a comparison needs of a measurement."""

    engine: str
    seconds: list[float]
    loss: float


class Report(NamedTuple):
    """What a comparison needs of a file."""

    version: int
    device: str
    versions: dict[str, str]
    precision: dict[str, str]
    workloads: dict[Workload, Timed]


def write(path: Path, setup: dict[str, Any], measurements: list[Measurement]) -> None:
    """Write everything measured, with the raw repeats. JSON has no NaN, so that becomes null."""

    def entry(measurement: Measurement) -> dict[str, Any]:
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in measurement._asdict().items()
        } | {"workload": measurement.workload._asdict()}

    entries = [entry(measurement) for measurement in measurements]
    content = {"format": _FORMAT, "version": VERSION, **setup, "measurements": entries}
    try:
        path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def _timed(entry: dict[str, Any]) -> tuple[Workload, Timed]:
    seconds = entry["seconds"]
    if len(seconds) < 2 or not all(0 < one < math.inf for one in seconds):
        raise ValueError(f"seconds must list two or more positive times, got {seconds!r}")
    workload = Workload(**entry["workload"])
    loss = math.nan if entry["loss"] is None else float(entry["loss"])
    return (
        workload._replace(sizes=tuple(workload.sizes)),
        Timed(str(entry["engine"]), [float(one) for one in seconds], loss),
    )


def read(path: Path) -> Report:
    """Read a file from `write`, or raise a ValueError that says what is wrong with it."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError("it holds other JSON")
        if not content["measurements"]:
            raise ValueError("it has no measurements")
        return Report(
            content["version"],
            str(content["device"]),
            dict(content["versions"]),
            {name: content["precision"][name] for name in ("dtype", "matmul")},
            dict(map(_timed, content["measurements"])),
        )
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a benchmark report ({reason}); make one with --out"
        ) from error


def check_alike(first: Report, second: Report) -> None:
    """Refuse two reports that did not do the same work."""
    if first.version != second.version:
        raise ValueError(
            f"the reports hold versions {first.version!r} and {second.version!r} of the workloads; "
            "measure both with one release of jaxadapt"
        )
    if first.precision["dtype"] != second.precision["dtype"]:
        raise ValueError(
            f"the workloads ran in {first.precision['dtype']} and {second.precision['dtype']}; "
            "measure both with the same JAX_ENABLE_X64"
        )
    if unlike := first.workloads.keys() ^ second.workloads.keys():
        raise ValueError(
            f"the reports differ in their workloads, such as {min(one.name for one in unlike)}; "
            "measure both with --quick, or both without"
        )


def speed_up(before: list[float], after: list[float]) -> tuple[float, float, float]:
    """The ratio of geometric mean times, and its 95% interval: Welch's, on the logarithms."""
    from scipy import stats

    logs = np.log(before), np.log(after)
    middle = logs[0].mean() - logs[1].mean()
    variances = np.array([one.var(ddof=1) / len(one) for one in logs])
    reach = 0.0
    if variances.any():
        freedom = variances.sum() ** 2 / np.sum(variances**2 / [len(one) - 1 for one in logs])
        reach = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum())
    ratio, low, high = np.exp([middle, middle - reach, middle + reach]).tolist()
    return ratio, low, high
