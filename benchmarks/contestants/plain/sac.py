"""SAC on one Pendulum, with one update a step. The two critics run under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import optax

from contestants.plain.parts import Pendulum, init_mlp, mean_return, mlp, step


def prepare(w):
    net, optimizer = functools.partial(mlp, activation=jax.nn.relu), optax.adam(w["learning_rate"])

    def sample(actor, key, obs):
        mean, log_std = jnp.split(net(actor, obs), 2, -1)
        log_std, noise = jnp.clip(log_std, -20, 2), jax.random.normal(key, mean.shape)
        actions = jnp.tanh(mean + jnp.exp(log_std) * noise)
        return actions, (jax.scipy.stats.norm.logpdf(noise) - log_std - jnp.log(1 - actions**2 + 1e-6)).sum(-1)

    def q_values(critics, obs, actions):
        return jax.vmap(net, (0, None))(critics, jnp.concatenate([obs, actions], -1))[..., 0]

    def loss(params, target, rows, keys):
        (actor, critics, log_alpha), fixed = params, jax.lax.stop_gradient(params)
        obs, next_obs, actions, rewards, alpha = rows[:, :3], rows[:, 3:6], rows[:, 6:7], rows[:, 7], jnp.exp(fixed[2])
        next_actions, next_log_probs = sample(fixed[0], keys[0], next_obs)
        targets = rewards + w["gamma"] * (q_values(target, next_obs, next_actions).min(0) - alpha * next_log_probs)
        critic_loss = 0.5 * ((q_values(critics, obs, actions) - targets) ** 2).sum(0)
        new_actions, log_probs = sample(actor, keys[1], obs)
        actor_loss = alpha * log_probs - q_values(fixed[1], obs, new_actions).min(0)
        return (critic_loss + actor_loss - log_alpha * jax.lax.stop_gradient(log_probs - 1)).mean()

    def collect(world, key, action):
        state, age, rows, count = world
        next_state, age, next_obs, reward, _ = step(Pendulum, key, state, age, action)
        row = jnp.concatenate([Pendulum.observe(state), next_obs, action, reward[None]])
        return next_state, age, rows.at[count % len(rows)].set(row), count + 1

    def iteration(carry, keys):
        world, params, target, opt_state = carry
        world = collect(world, keys[0], sample(params[0], keys[1], Pendulum.observe(world[0]))[0])
        rows = world[2][jax.random.randint(keys[2], (w["batch_size"],), 0, jnp.minimum(world[3], w["buffer_size"]))]
        updates, opt_state = optimizer.update(jax.grad(loss)(params, target, rows, keys[3:]), opt_state)
        params = optax.apply_updates(params, updates)
        return (world, params, optax.incremental_update(params[1], target, w["tau"]), opt_state), None

    @jax.jit
    def train(seed):
        keys, warmup = jax.random.split(jax.random.key(seed), 6), w["warmup_steps"]
        critics = jax.vmap(lambda key: init_mlp(key, (4, *w["hidden"], 1)))(jax.random.split(keys[0]))
        params = init_mlp(keys[1], (3, *w["hidden"], 2)), critics, jnp.zeros(())
        world = Pendulum.reset(keys[2]), 0, jnp.zeros((w["buffer_size"], 8)), 0
        drawn = jax.random.split(keys[3], warmup), jax.random.uniform(keys[4], (warmup, 1), minval=-1)
        world, _ = jax.lax.scan(lambda world, drawn: (collect(world, *drawn), None), world, drawn)
        carry = world, params, critics, optimizer.init(params)
        return jax.lax.scan(iteration, carry, jax.random.split(keys[5], (w["steps"] - warmup, 5)))[0][1][0]

    score = jax.jit(lambda actor: mean_return(Pendulum, lambda obs: jnp.tanh(net(actor, obs)[:1])))
    return lambda seed: jax.block_until_ready(train(seed)), score
