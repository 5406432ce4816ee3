"""Launch a graph of scalars as one Pallas Mosaic GPU kernel."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas

from jaxadapt.engines.fused import graph, rules
from jaxadapt.engines.fused.graph import Node
from jaxadapt.engines.jaxpr import interpreter
from jaxadapt.trees import is_key

_THREADS = 128  # A warpgroup, the unit that Mosaic GPU programs.


def vmap(f: Callable, axis: int = 0, interpret: bool = False) -> Callable:
    """``jax.vmap(f, in_axes=axis, out_axes=axis)`` as one kernel, with ``axis`` 0 or -1.

    Each restart's values stay in one thread's registers from start to end, so ``f`` should hold a
    whole loop over a state of at most a few hundred numbers. It needs an NVIDIA GPU
    no older than Hopper; ``interpret=True`` runs the kernel's code on any device, for testing.

    Tracing raises ``NotImplementedError``, naming the primitive, if ``f`` does something that the
    kernel cannot: 64-bit arithmetic, indexing by a traced value, or a loop whose length differs
    between restarts, for example.
    """

    def mapped(*args: Any) -> Any:
        program, leaves, tree = interpreter.trace(f, args, axis)
        rules.check_types("an argument or result", [*program.in_avals, *program.out_avals])
        count = leaves[0].shape[-1]
        shapes = [graph.word_type(kind).shape for kind in program.in_avals]
        inputs = [graph.pack((Node((), True) for _ in np.ndindex(s)), s) for s in shapes]
        outputs = [graph.elements(value) for value in rules.run(program, inputs)]
        columns = [_to_columns(leaf) for leaf in leaves]
        dtypes = [graph.word_type(kind).dtype for kind in program.out_avals]
        results = _launch(inputs, columns, outputs, dtypes, interpret)
        return tree.unflatten(
            jnp.moveaxis(_from_columns(result[:, :count], kind), 0, axis)
            for result, kind in zip(results, program.out_avals, strict=True)
        )

    return mapped


def _to_columns(leaf: Array) -> Array:
    """A matrix with a column for each thread, from an array with the restarts last."""
    count = leaf.shape[-1]
    matrix = graph.key_data(jnp.moveaxis(leaf, -1, 0)).reshape(count, -1).T
    return jnp.pad(matrix, ((0, int(not matrix.size)), (0, -count % _THREADS)))


def _from_columns(matrix: Array, kind: Any) -> Array:
    """An array of the given type for each restart, on the first axis."""
    spelt = graph.word_type(kind)
    array = matrix[: spelt.size].T.reshape(matrix.shape[1], *spelt.shape).astype(spelt.dtype)
    if is_key(kind):
        return jax.random.wrap_key_data(array, impl="threefry2x32")
    return array


def _stored(dtype: Any) -> Any:
    """The dtype in memory: Mosaic GPU cannot load or store bool."""
    return np.int32 if dtype == np.bool_ else dtype


def _launch(
    inputs: list[np.ndarray],
    columns: list[Array],
    outputs: list[np.ndarray],
    dtypes: list[Any],
    interpret: bool,
) -> list[Array]:
    """Compute a matrix for each array of output nodes, from one for each array of input nodes."""
    width = columns[0].shape[1]
    tables = list(graph.tables([node for array in outputs for node in array.flat]))
    call, block, place = (_interpreted if interpret else _compiled)(width // _THREADS)

    def body(table_refs: list[Any], in_refs: list[Any], *out_refs: Any) -> None:
        threads = pallas.ds(block() * _THREADS, _THREADS)
        values: dict[Node, Any] = dict(zip(tables, table_refs, strict=True))
        for array, ref, matrix in zip(inputs, in_refs, columns, strict=True):
            for row, node in enumerate(array.flat):
                values[node] = graph.cast(place(ref[row, threads]), matrix.dtype)
        scope = graph.Scope(ChainMap(values), lambda x: place(lax.broadcast(x, (_THREADS,))))
        for array, ref in zip(outputs, out_refs, strict=True):
            for row, node in enumerate(array.flat):
                (value,) = scope.emit([graph.spread(node)])
                ref[row, threads] = graph.cast(value, ref.dtype)

    # Pallas takes no empty arrays, so each has a row at least.
    out_types = [
        jax.ShapeDtypeStruct((max(array.size, 1), width), _stored(dtype))
        for array, dtype in zip(outputs, dtypes, strict=True)
    ]
    operands = [jnp.ravel(graph.key_data(table.array)) for table in tables], columns
    return call(body, out_types)(*jax.tree.map(lambda x: x.astype(_stored(x.dtype)), operands))


# Each back end gives the call that makes a kernel, a function for the index of the current block
# of threads, and one that lays a vector out with an element for each thread.


def _interpreted(blocks: int) -> tuple[Callable, Callable, Callable]:
    def call(body: Callable, out_types: list) -> Callable:
        return pallas.pallas_call(body, out_types, grid=(blocks,), interpret=True)

    return call, lambda: pallas.program_id(0), lambda x: x


def _compiled(blocks: int) -> tuple[Callable, Callable, Callable]:
    from jax.experimental.pallas import mosaic_gpu

    layout = mosaic_gpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
    options = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)

    def call(body: Callable, out_types: list) -> Callable:
        return mosaic_gpu.kernel(
            body, out_type=out_types, grid=(blocks,), grid_names=("block",), compiler_params=options
        )

    return call, lambda: lax.axis_index("block"), lambda x: mosaic_gpu.layout_cast(x, layout)
