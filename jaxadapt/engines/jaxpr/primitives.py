"""What jaxadapt knows of JAX's primitives, by name. Every reader of jaxprs draws on this table."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
"""Primitives that only call a program, and the parameter that holds it."""

CUSTOM_CALLS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "searched": "jaxpr",
}
"""The same with a derivative of their own, which inlining drops."""

CHECKPOINTS = _names("remat2 checkpoint")
CALLBACKS = _names("pure_callback io_callback ffi_call")

OPAQUE = CALLBACKS | {"while"}
"""Primitives that ``jax.grad`` refuses."""

FLAT = CALLBACKS | _names("ceil floor round sign")
"""Primitives whose floating results have no derivative, or one of zero."""

TAME = _names("""
    abs add add_any and ceil clamp convert_element_type copy eq floor ge gt is_finite le lt max min
    mul ne neg nextafter not or round select_n shift_left shift_right_arithmetic shift_right_logical
    sign square stop_gradient sub xor
""")
"""Elementwise primitives whose results are finite if their operands are, short of overflow."""

ELEMENTWISE = TAME | _names("""
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh div erf erfc exp exp2 expm1 integer_pow log
    log1p logistic pow rem rsqrt sin sinh sqrt tan tanh
""")
"""Primitives whose every result depends on the operands at the same position alone."""

NOT_IN_KERNEL = _names("acos acosh asin asinh atan atanh cbrt cosh erfc nextafter sinh")
"""Those of them that the fused kernel can neither emit nor rewrite."""

REDUCTIONS = {
    "reduce_and": "bitwise_and",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "bitwise_or",
    "reduce_prod": "mul",
    "reduce_sum": "add",
}
"""Each reduction, and the function of ``jax.lax`` that it folds with."""

SHUFFLES = _names("""
    broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack tile transpose
    unstack
""")
"""Primitives that only move elements, to places that are known when tracing."""

PRODUCTS = _names("dot_general conv_general_dilated")
LOOPS = _names("scan while")
LAPACK = _names("cholesky eig eigh lu qr schur svd triangular_solve")

CONTINUOUS = (
    SHUFFLES
    | PRODUCTS
    | _names("""
    abs add add_any atan clamp cos cosh erf exp expm1 iota jit logistic max min mul neg reduce_max
    reduce_min reduce_prod reduce_sum sin sinh square sub tanh
""")
)
"""Primitives whose floating results are continuous and defined everywhere."""
