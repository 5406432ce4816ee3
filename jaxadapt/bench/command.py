"""The benchmark's command line, and its tables."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxadapt.bench import device, reports, workloads
from jaxadapt.bench.measure import Measurement, measure
from jaxadapt.engines.choice import NAMES, Unsuitable

_REPEATS, _QUICK_REPEATS = 7, 5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxadapt bench", description="Time fixed workloads on this device."
    )
    parser.add_argument("--quick", action="store_true", help="fewer workloads and repeats")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write a JSON report")
    parser.add_argument(
        "--engine", choices=NAMES, default="auto", help="the engine for weight search"
    )
    parser.add_argument(
        "--compare", type=Path, nargs=2, metavar=("A", "B"), help="compare two reports instead"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the benchmark. Gives the exit status: 1 if a workload failed to learn."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.compare and (options.quick or options.out or options.engine != "auto"):
        parser.error("--compare measures nothing, so it takes no other option")
    if options.out and (options.out.is_dir() or not options.out.parent.is_dir()):
        parser.error(f"--out must name a file in a folder that exists, got {options.out}")
    try:
        if options.compare:
            _compare(*options.compare)
            return 0
        return _run(options.quick, options.engine, options.out)
    except ValueError as error:
        parser.error(str(error))


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _header(*columns: str) -> None:
    print()
    _row(*columns)
    _row(*["---"] * len(columns))


def _setup(name: str, versions: dict[str, str], precision: dict[str, str]) -> str:
    packages = ", ".join(f"{package} {version}" for package, version in versions.items())
    return f"{name}; {packages}; {precision['dtype']}, products at {precision['matmul']} precision."


def _show(measured: Measurement) -> None:
    share, ceiling = max(
        (measured.arithmetic_share, "arithmetic"), (measured.memory_share, "memory")
    )
    _row(
        measured.workload.name,
        measured.engine,
        f"{measured.steps_per_second:,.0f}",
        f"{measured.compile_seconds:.1f} s",
        f"{measured.memory_bytes / 2**20:,.2f} MiB",
        f"{share:.1%} of {ceiling}",
        f"{measured.first_loss:.3g} to {measured.loss:.3g}",
    )


def _run(quick: bool, engine: str, out: Path | None) -> int:
    name, versions, precision = device.describe(), device.versions(), device.precision()
    print(_setup(name, versions, precision), flush=True)
    ceilings = device.measure_ceilings()
    print(
        f"Ceilings: {ceilings.flops_per_second / 1e9:,.0f} GFLOP/s and "
        f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s. Workloads: version {workloads.VERSION}."
    )
    _header("workload", "engine", "steps/s", "compile", "memory", "share of ceiling", "loss")
    measurements = []
    for workload in workloads.QUICK if quick else workloads.FULL:
        asked = engine if workload.method == "weight_search" else "auto"
        try:
            measured = measure(workload, ceilings, _QUICK_REPEATS if quick else _REPEATS, asked)
        except Unsuitable as error:
            _row(workload.name, f"not run: {error}", *[""] * 5)
            continue
        measurements.append(measured)
        _show(measured)
    if out:
        setup = {"device": name, "versions": versions, "precision": precision}
        reports.write(out, setup | {"ceilings": ceilings._asdict()}, measurements)
    failed = [one.workload.name for one in measurements if not one.loss < one.first_loss]
    if failed:
        print(f"The loss did not fall, so do not trust: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _compare(*paths: Path) -> None:
    first, second = map(reports.read, paths)
    reports.check_alike(first, second)
    for label, report in zip("AB", (first, second), strict=True):
        print(f"{label}: {_setup(report.device, report.versions, report.precision)}")
    _header("workload", "engines", "B's speed over A's", "95% interval", "losses")
    for workload, before in first.workloads.items():
        after = second.workloads[workload]
        ratio, low, high = reports.speed_up(before.seconds, after.seconds)
        _row(
            workload.name,
            f"{before.engine}, {after.engine}",
            f"{ratio:.3g}x",
            f"{low:.3g} to {high:.3g}",
            f"{before.loss:.3g}, {after.loss:.3g}",
        )
