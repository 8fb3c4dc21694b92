"""Double DQN on gymnax and flashbax, as one `lax.scan` with no checks and no metrics.

For speed, the warm-up has a loop of its own, all keys and exploration noise are drawn ahead, a transition is one row of
one array, and the target is copied between blocks of updates.
"""

import itertools

import flashbax
import gymnax
import jax
import jax.numpy as jnp
import optax


def q_values(params, x):
    for weights, biases in params[:-1]:
        x = jax.nn.relu(x @ weights + biases)
    return x @ params[-1][0] + params[-1][1]


def prepare(w):
    (env, physics), count, period = gymnax.make(w["task"]), w["num_envs"], w["target_period"]
    (width,), choices = env.observation_space(physics).shape, env.num_actions
    reset, step = jax.vmap(env.reset, (0, None)), jax.vmap(env.step, (0, 0, 0, None))
    buffer = flashbax.make_item_buffer(w["buffer_size"], 1, w["batch_size"], add_batches=True)
    optimizer = optax.chain(optax.clip_by_global_norm(w["max_grad_norm"]), optax.adam(w["learning_rate"]))
    warmup = w["warmup_steps"] // count
    blocks = (w["steps"] // count - warmup) // period

    def collect(world, keys, actions):
        obs, state, stored = world
        next_obs, state, rewards, done, _ = step(keys, state, actions, physics)
        return next_obs, state, buffer.add(stored, jnp.column_stack([obs, next_obs, actions, rewards, done]))

    def loss(params, target, rows):
        obs, next_obs, (actions, rewards, done) = rows[:, :width], rows[:, width:-3], rows[:, -3:].T
        best = jax.nn.one_hot(q_values(jax.lax.stop_gradient(params), next_obs).argmax(-1), choices)
        returns = rewards + w["gamma"] * (1 - done) * (best * q_values(target, next_obs)).sum(-1)
        taken = (jax.nn.one_hot(actions.astype(int), choices) * q_values(params, obs)).sum(-1)
        return 0.5 * jnp.square(taken - returns).mean()

    def block(carry, drawn):
        target = carry[1]

        def iteration(carry, drawn):
            (world, params, state), (step_keys, sample_key, explores, random) = carry, drawn
            world = collect(world, step_keys, jnp.where(explores, random, q_values(params, world[0]).argmax(-1)))
            grads = jax.grad(loss)(params, target, buffer.sample(world[2], sample_key).experience)
            updates, state = optimizer.update(grads, state)
            return (world, optax.apply_updates(params, updates), state), None

        return jax.lax.scan(iteration, carry, drawn)

    @jax.jit
    def train(seed):
        keys, shape = iter(jax.random.split(jax.random.key(seed), 16)), (blocks, period, count)
        start = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        sizes = itertools.pairwise((width, *w["hidden"], choices))
        params = [(start(next(keys), size), jnp.zeros(size[1])) for size in sizes]
        world = *reset(jax.random.split(next(keys), count), physics), buffer.init(jnp.zeros(2 * width + 3))
        drawn = (
            jax.random.split(next(keys), (warmup, count)),
            jax.random.randint(next(keys), (warmup, count), 0, choices),
        )
        world, _ = jax.lax.scan(lambda world, drawn: (collect(world, *drawn), None), world, drawn)

        progress = (warmup + jnp.arange(blocks * period).reshape(blocks, period, 1)) * count / w["steps"]
        epsilon = 1 + (w["final_epsilon"] - 1) * jnp.minimum(progress / w["exploration_share"], 1)
        drawn = jax.random.split(next(keys), shape), jax.random.split(next(keys), shape[:2])
        drawn += jax.random.uniform(next(keys), shape) < epsilon, jax.random.randint(next(keys), shape, 0, choices)
        return jax.lax.scan(block, (world, params, optimizer.init(params)), drawn)[0][1]

    @jax.jit
    def score(params):
        def play(carry, keys):
            obs, state, is_alive = carry
            obs, state, rewards, done, _ = step(keys, state, q_values(params, obs).argmax(-1), physics)
            return (obs, state, is_alive & ~done), rewards * is_alive

        keys = jax.random.split(jax.random.key(0), (1 + physics.max_steps_in_episode, 16))
        return jax.lax.scan(play, (*reset(keys[0], physics), jnp.ones(16, bool)), keys[1:])[1].sum(0).mean()

    return lambda seed: jax.block_until_ready(train(seed)), score
