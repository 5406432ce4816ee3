"""Balance a pole on a cart, in a JAX simulation with random starts.

The force is full left or full right and the loss counts ticks, so there is no gradient anywhere.
"""

import jax
import jax.numpy as jnp

import jaxadapt as ja

TICKS = 200
GRAVITY, FORCE, INTERVAL = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
TRACK, TILT = 2.4, 0.2094  # The episode ends beyond this position, or this angle.


def init(key):
    """A policy with 4 inputs, 4 hidden neurons and 1 output."""
    first, second = jax.random.split(key)
    return {
        "hidden": jax.random.uniform(first, (4, 4), minval=-1, maxval=1),
        "output": jax.random.uniform(second, (4,), minval=-1, maxval=1),
    }


def move(state, force):
    """One Euler step of the cart and its pole."""
    _, velocity, angle, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (force + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    torque = (GRAVITY * sin - cos * push) / inertia
    acceleration = push - POLE_MASS * HALF_LENGTH * torque * cos / TOTAL_MASS
    rates = velocity, acceleration, spin, torque
    return tuple(value + INTERVAL * rate for value, rate in zip(state, rates, strict=True))


def objective(params, key):
    """The share of the ticks that come after the pole's fall, from one random start."""

    def tick(carry, _):
        state, upright, lost = carry
        vote = jnp.tanh(jnp.stack(state) @ params["hidden"]) @ params["output"]
        state = move(state, jnp.where(vote > 0, FORCE, -FORCE))
        upright &= (abs(state[0]) < TRACK) & (abs(state[2]) < TILT)
        # Summing in the carry stores nothing for each tick, which the GPU kernel needs.
        return (state, upright, jnp.where(upright, lost, lost + 1)), None

    start = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
    carry = tuple(start), jnp.array(True), jnp.zeros((), start.dtype)
    (_, _, lost), _ = jax.lax.scan(tick, carry, length=TICKS)
    return lost / TICKS


def main(steps=1000, restarts=16, engine="auto"):
    key = jax.random.key(0)
    run = ja.minimize(
        key, objective, init, noisy=True, steps=steps, restarts=restarts, engine=engine
    )
    print(run)
    print(f"The best policy lasts {TICKS * (1 - run.best_loss):.1f} of {TICKS} ticks on average.")
    return run


if __name__ == "__main__":
    main()
