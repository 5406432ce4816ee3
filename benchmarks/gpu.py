"""Every race for a GPU. With ``--quick`` it also runs on a CPU, interpreting the fused kernel."""

import functools
import sys
import warnings

import jax

import jaxadapt as ja
from benchmarks import fashion, restarts, tasks, timing
from benchmarks.evolved_network import Setting
from examples import cartpole, fashion_data

STRATEGIES = [
    Setting("Open_ES", population, batch_size, 0.003, 3e-3, generations)
    for population, batch_size in [(512, 1024), (2048, 1024), (1024, 2048)]
    for generations in (1000, 4000)
] + [Setting("PGPE", 1024, 1024, 0.01, 3e-3, 2000)]


def training(quick):
    """jaxadapt keeps float32 products exact unless told otherwise, so ``cost`` tries both."""
    data = jax.device_put(fashion_data.load())
    if quick:
        yield from fashion.against_evolution(data, 0.3, fashion.TOY_STRATEGIES, [512])
    else:
        yield from fashion.against_evolution(data, 0.86, STRATEGIES, [1024, 512])
    for precision in "highest", "default":
        with jax.default_matmul_precision(precision):
            yield from fashion.cost(data, [10 if quick else 1200], f", {precision} precision")


def trials(quick, fused):
    for engine in "auto", fused:
        count, steps = (128, 10) if quick else (262_144, 1000)
        for name, *cells in restarts.trials(tasks.parity(), count, steps, engine):
            yield f"{name}, `{engine}` engine", *cells


def rollout(quick, fused):
    count, steps = (8, 2) if quick else (4096, 1000)
    search = functools.partial(
        ja.minimize, jax.random.key(0), cartpole.objective, cartpole.init, noisy=True
    )
    calls = {
        engine: functools.partial(search, steps=steps, restarts=count, engine=engine)
        for engine in ("vmap", fused)  # The kernel's check would compile vmap off its clock.
    }
    theirs, ours = timing.side_by_side(calls).values()
    yield timing.race(
        f"Cart-pole, {count:,} restarts of {steps:,} steps: `{fused}` against `vmap`",
        ours.warm,
        theirs.warm,
        f"mean loss {theirs.result.loss.mean():.3f} to the kernel's {ours.result.loss.mean():.3f}; "
        f"first calls {timing.duration(theirs.cold)} and {timing.duration(ours.cold)}",
    )


def main(argv=None):
    options = timing.options(__doc__, ("training", "trials", "rollout"), argv)
    on_gpu = jax.default_backend() == "gpu"
    if not (on_gpu or options.quick):
        sys.exit("JAX finds no GPU here. Pass --quick to try these races at toy size on the CPU.")
    warnings.filterwarnings("error", "the fused kernel")  # Never time vmap under its name.
    fused = "fused" if on_gpu else "fused-interpret"
    sections = {
        "training": training(options.quick),
        "trials": trials(options.quick, fused),
        "rollout": rollout(options.quick, fused),
    }
    timing.table(timing.RACE_COLUMNS, (row for name in options.sections for row in sections[name]))


if __name__ == "__main__":
    main()
