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
    search = ja.ask_tell(np.zeros(4), noisy=True, candidates=4)
    state, streak = search.init(jax.random.key(seed)), 0
    for start in np.random.default_rng(seed).integers(FRESH, size=rounds).tolist():
        # A round's candidates share one start, so that they differ only in their weights.
        policies = search.ask(state)
        returns = [episode(env, weights, start) for weights in policies]
        streak = streak + 1 if returns[0] == FULL_RETURN else 0
        state = search.tell(state, -np.array(returns))
        if streak == STREAK:
            return policies[0], state.evaluations
    return state.params, state.evaluations


def main(seed=0, rounds=1000, episodes=100):
    with gym.make("CartPole-v1") as env:
        weights, spent = train(env, seed, rounds)
        mean = np.mean([episode(env, weights, FRESH + n) for n in range(episodes)])
    print(f"Mean return over {episodes} fresh episodes: {mean:.1f}, after {spent} of training.")
    return mean, spent


if __name__ == "__main__":
    main()
