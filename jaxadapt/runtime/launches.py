"""The choice of engine on an accelerator, where a small step costs what its launches do."""

import functools
import re

import jax

from jaxadapt.engines.choice import Engine
from jaxadapt.runtime.programs import programs_for
from jaxadapt.runtime.signatures import Signature

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_KERNEL = re.compile(r" (fusion|custom-call|copy|dot|sort)\(")
_INNER = re.compile(r" (?:while\(.*body|call\(.*to_apply)=%?([\w.\-]+)")
_TRIPS = re.compile(r'known_trip_count":\{"n":"(\d+)')


@functools.lru_cache(maxsize=64)
def count(program: jax.stages.Compiled) -> int:
    """The kernels that one call launches. A loop of unknown length counts once."""
    found = _COMPUTATION.findall(program.as_text() or "")
    bodies = {"" if entry else name: body.splitlines() for entry, name, body in found}

    def of_line(line: str) -> int:
        if inner := _INNER.search(line):
            trips = int(known[1]) if (known := _TRIPS.search(line)) else 1
            return trips * sum(map(of_line, bodies[inner[1]]))
        return bool(_KERNEL.search(line))

    return sum(map(of_line, bodies.get("", ())))


def fewest(signature: Signature, engines: list[Engine]) -> Engine:
    """The first of the engines whose compiled steps launch the fewest kernels."""
    if len(engines) == 1:
        return engines[0]
    steps = {engine: programs_for(signature, engine).steps for engine in engines}
    return min(steps, key=lambda engine: count(steps[engine].compiled))
