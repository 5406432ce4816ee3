"""Learn from a stream, one sample at a time, while its rule changes half-way."""

import jax
import numpy as np

import jaxadapt as ja

METHODS = {
    "neuron search": ja.neuron_search(),
    "backpropagation": ja.backprop(),
    "classic neuron search": ja.classic.neuron_search(),
}


def make(length):
    """Three inputs, and a smooth target whose rule changes at the middle."""
    x = np.random.default_rng(0).uniform(-1, 1, (length, 3)).astype(np.float32)
    a, b, c = x.T
    y = np.where(np.arange(length) < length // 2, np.sin(2 * a) + b * c, a * b - np.sin(2 * c))
    return x, y[:, None]


def follow(key, net, method, x, y):
    """The squared error of each prediction, made before the learner sees its target."""
    learner = ja.online(net, method=method)
    _, info = jax.lax.scan(
        lambda state, sample: learner.update(state, *sample),
        learner.init(key),
        (x[:, None], y[:, None]),  # Batches of one.
    )
    return 2 * info.loss


def main(length=20_000, methods=METHODS, picture="drifting_stream.png"):
    from matplotlib import pyplot

    x, y = make(length)
    figure, ax = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    curves = {}
    for name, method in methods.items():
        errors = follow(jax.random.key(0), ja.mlp([3, 16, 1]), method, x, y)
        curves[name] = np.asarray(ja.smoothing.smooth(errors, rate=0.01)) / y.var()
        print(f"{name}: NMSE {curves[name][-1]:.4f} at the end")
        ax.semilogy(curves[name], label=name, linewidth=1)
    ax.axvline(length // 2, color="grey", linestyle=":")
    ax.set(xlabel="Sample", ylabel="NMSE, smoothed")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture)
    pyplot.close(figure)
    print(f"Saved {picture}")
    return curves


if __name__ == "__main__":
    main()
