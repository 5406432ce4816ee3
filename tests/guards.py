import jax


def undifferentiable(function):
    """The same function, but it raises if anything differentiates it."""
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def _(primals, tangents):
        raise AssertionError("differentiated")

    return wrapped
