"""``compiler_options`` for an outermost ``jax.jit`` on a CPU. They keep IEEE arithmetic."""

from typing import Any

import jax

# The first removes optimisation barriers before fusion; the second cannot compile any left.
_AGAINST_BARRIERS = ["cse_barrier_expander", "small-while-loop-hoisting"]


def cpu_options(*, split_loops: bool) -> dict[str, Any]:
    """Wide vectors. Only large arrays repay ``split_loops``, sharing each loop among the cores."""
    passes = _AGAINST_BARRIERS * (jax.__version_info__ < (0, 11))
    passes += [] if split_loops else ["cpu-parallel-task-assigner"]
    disabled = {"xla_disable_hlo_passes": ",".join(passes)} if passes else {}
    return {"xla_cpu_prefer_vector_width": 512, **disabled}


CPU_OPTIONS = cpu_options(split_loops=False)
"""For small problems."""
