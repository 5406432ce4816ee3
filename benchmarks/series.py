"""Time series for the benchmarks of recurrent networks."""

import numpy as np


def mackey_glass(count):
    """The Mackey-Glass series with a delay of 17, every 6th point, standardised."""
    per_unit, settle = 10, 100
    delay, stride = 17 * per_unit, 6 * per_unit
    values = [1.2] * (delay + 1)
    for _ in range((count + settle) * stride):
        now, then = values[-1], values[-1 - delay]
        values.append(now + (0.2 * then / (1 + then**10) - 0.1 * now) / per_unit)
    series = np.array(values[::stride][-count:], np.float32)
    return (series - series.mean()) / series.std()


def delayed_xor(delay, count, seed):
    """Sequences of -1 and 1. The target is the product of two neighbours, ``delay`` ticks later."""
    bits = np.random.default_rng(seed).choice(np.float32([-1, 1]), (count, delay + 30, 1))
    products = np.roll(bits, delay, 1) * np.roll(bits, delay + 1, 1)
    products[:, : delay + 1] = 0
    return bits, products
