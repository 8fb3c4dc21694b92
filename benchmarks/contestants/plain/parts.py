"""An MLP and the two tasks, for the plain loops. A task's functions take one state, and `step` restarts episodes."""

import itertools

import jax
import jax.numpy as jnp


def init_mlp(key, sizes, last_scale=1.0):
    layers = list(itertools.pairwise(sizes))
    scales = [1.0] * (len(layers) - 1) + [last_scale]
    return [
        (scale * jax.random.normal(key, size) / size[0] ** 0.5, jnp.zeros(size[1]))
        for key, size, scale in zip(jax.random.split(key, len(layers)), layers, scales, strict=True)
    ]


def mlp(params, x, activation):
    for weights, biases in params[:-1]:
        x = activation(x @ weights + biases)
    return x @ params[-1][0] + params[-1][1]


class CartPole:
    limit = 500

    @staticmethod
    def reset(key):
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    @staticmethod
    def observe(state):
        return state

    @staticmethod
    def physics(state, action):
        x, speed, angle, spin = state
        push = (20.0 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.5 * (4 / 3 - jnp.cos(angle) ** 2 / 11))
        state = state + 0.02 * jnp.stack([speed, push - turn * jnp.cos(angle) / 22, spin, turn])
        x, _, angle, _ = state
        return state, 1.0, (abs(x) > 2.4) | (abs(angle) > jnp.pi / 15)


class Pendulum:
    limit = 200

    @staticmethod
    def reset(key):
        return jax.random.uniform(key, (2,), minval=-1) * jnp.array([jnp.pi, 1])

    @staticmethod
    def observe(state):
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])

    @staticmethod
    def physics(state, action):
        (angle, spin), torque = state, 2 * action[0]
        cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
        return jnp.stack([angle + 0.05 * spin, spin]), -cost, False


def step(task, key, state, age, action):
    """The state and the age to go on from, the true next observation, the reward, and whether the episode ended."""
    state, reward, terminated = task.physics(state, action)
    done = terminated | (age + 1 >= task.limit)
    return jnp.where(done, task.reset(key), state), jnp.where(done, 0, age + 1), task.observe(state), reward, done


def mean_return(task, act, episodes=16):
    def one_step(carry, _):
        state, is_alive = carry
        state, reward, terminated = task.physics(state, act(task.observe(state)))
        return (state, is_alive & ~jnp.asarray(terminated)), reward * is_alive

    def episode(key):
        return jax.lax.scan(one_step, (task.reset(key), jnp.array(True)), length=task.limit)[1].sum()

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), episodes)).mean()
