"""Solve Gymnasium's CartPole-v1, a simulator that JAX cannot trace, through ask and tell."""

import gymnasium as gym
import jax
import numpy as np

import jaxadapt as ja

FULL_RETURN = 500
STREAK = 50  # One full episode may be luck, so stop only after this many in a row.
FRESH = 10**6  # The first seed of the test episodes; training stays below it.


def episode(env, weights, seed):
    """The return of a linear policy, from the start that the seed decides."""
    observation, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        observation, reward, fallen, timed_out, _ = env.step(int(observation @ weights > 0))
        total, done = total + reward, fallen or timed_out
    return total


def train(env, seed, rounds):
    """A policy, and the episodes that it took."""
    draws, spent = np.random.default_rng(seed), 0

    def play(weights, start):
        nonlocal spent
        spent += 1
        return episode(env, weights, int(start))

    search = ja.ask_tell(np.zeros(4), noisy=True, candidates=4)
    state = search.init(jax.random.key(seed))
    for start in draws.integers(FRESH, size=rounds):
        # A round's candidates share one start, so that they differ only in their weights.
        state = search.tell(state, [-play(weights, start) for weights in search.ask(state)])
        if state.loss == -FULL_RETURN and all(
            play(state.params, other) == FULL_RETURN for other in draws.integers(FRESH, size=STREAK)
        ):
            break
    return state.params, spent


def main(seed=0, rounds=1000, episodes=100):
    with gym.make("CartPole-v1") as env:
        weights, spent = train(env, seed, rounds)
        mean = np.mean([episode(env, weights, FRESH + n) for n in range(episodes)])
    print(f"Mean return over {episodes} fresh episodes: {mean:.1f}, after {spent} of training.")
    return mean, spent


if __name__ == "__main__":
    main()
