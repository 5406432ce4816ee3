"""How often, and how soon, does each search learn four-bit parity? One figure from many seeds."""

import functools
import itertools

import jax
import numpy as np

import jaxadapt as ja

METHODS = {
    "weight search": ja.weight_search(),
    "without its forecast": ja.weight_search(averages=0),
    "classic": ja.grid(ja.classic.weight_search, step_size=[0.01, 0.03, 0.1]),
}


def main(seeds=1000, steps=20_000, path="parity.png"):
    x = np.array(list(itertools.product([-1.0, 1.0], repeat=4)))
    net = ja.mlp([4, 8, 1])
    task = functools.partial(ja.fit, net=net, x=x, y=x.prod(1), steps=steps, target=1e-3)
    study = ja.study(jax.random.key(0), task, METHODS, seeds=seeds)
    print(study, study.compare("weight search", "classic"), sep="\n\n")

    ax = study.plot()
    ax.set_title(f"Four-bit parity on a 4-8-1 network, to a loss of 0.001: {seeds:,} seeds")
    ax.figure.savefig(path, dpi=110)
    return study


if __name__ == "__main__":
    main()
