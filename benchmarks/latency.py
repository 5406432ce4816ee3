"""How long the smallest things take: importing, a first call, and a warm one."""

import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp

import jaxadapt as ja
from benchmarks import timing

FIRST_CALL = """
ja.minimize(jax.random.key(0), lambda w: jnp.sum(w**2), jnp.ones(100), steps=10).best
""".strip()


def in_fresh_process(setup, statement):
    """The seconds that a statement takes in a new interpreter, with no compilation cache."""
    script = f"""
import os, time
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
{setup}
began = time.perf_counter()
{statement}
print(time.perf_counter() - began)
"""
    return float(subprocess.check_output([sys.executable, "-c", script]))


def rows(repeats):
    def fresh(setup, statement):
        times = [in_fresh_process(setup, statement) for _ in range(repeats)]
        return timing.duration(statistics.median(times))

    key, start = jax.random.key(0), jnp.ones(100)
    warm = timing.measure(lambda: ja.minimize(key, lambda w: jnp.sum(w**2), start, steps=10), 200)
    yield "a warm `minimize`: 10 steps, 100 parameters, a new lambda", timing.duration(warm.warm)
    yield (
        "the same as a process's first call, compiling included",
        fresh("import jax, jax.numpy as jnp, jaxadapt as ja", f"{FIRST_CALL}.block_until_ready()"),
    )
    yield "`import jax, optax`", fresh("", "import jax, optax")
    yield "`import jaxadapt` after that", fresh("import jax, optax", "import jaxadapt")


def main(argv=None):
    quick = timing.options(__doc__, argv=argv).quick
    timing.table(("call", "median time"), rows(1 if quick else 5))


if __name__ == "__main__":
    main()
