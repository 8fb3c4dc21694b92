"""PPO on CartPole, with seeds under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import optax

from contestants.plain.parts import CartPole, init_mlp, mean_return, mlp, step


def prepare(w):
    count, length, net = w["num_envs"], w["rollout_length"], functools.partial(mlp, activation=jnp.tanh)
    optimizer = optax.chain(optax.clip_by_global_norm(w["max_grad_norm"]), optax.adam(w["learning_rate"], eps=1e-5))

    def log_probs_of(logits, actions):
        return (jax.nn.one_hot(actions, 2) * jax.nn.log_softmax(logits)).sum(-1)

    def loss(params, batch):
        obs, actions, old_log_probs, old_values, advantages = batch
        logits, values, targets = net(params[0], obs), net(params[1], obs)[:, 0], old_values + advantages
        ratio = jnp.exp(log_probs_of(logits, actions) - old_log_probs)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - w["clip"], 1 + w["clip"]) * advantages)
        clipped = old_values + jnp.clip(values - old_values, -w["clip"], w["clip"])
        value_loss = 0.5 * jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2)
        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
        return (w["value_coef"] * value_loss - surrogate - w["entropy_coef"] * entropy).mean()

    def descend(learner, batch):
        params, opt_state = learner
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    def iteration(carry, key):
        (states, ages), learner = carry
        (actor, critic), (rollout_key, order_key) = learner[0], jax.random.split(key)

        def collect(world, key):
            (obs, ages), keys = world, jax.random.split(key, count + 1)
            logits = net(actor, obs)
            actions = jax.random.categorical(keys[0], logits)
            states, ages, _, rewards, done = jax.vmap(functools.partial(step, CartPole))(keys[1:], obs, ages, actions)
            return (states, ages), (obs, actions, log_probs_of(logits, actions), rewards, done)

        def accumulate(advantage, each):
            delta, discount = each
            advantage = delta + discount * w["gae_lambda"] * advantage
            return advantage, advantage

        world, steps = jax.lax.scan(collect, (states, ages), jax.random.split(rollout_key, length))
        obs, actions, log_probs, rewards, done = steps
        values, discounts = net(critic, jnp.concatenate([obs, world[0][None]]))[..., 0], w["gamma"] * ~done
        deltas = rewards + discounts * values[1:] - values[:-1]
        advantages = jax.lax.scan(accumulate, jnp.zeros(count), (deltas, discounts), reverse=True)[1]
        rows = [x.reshape(-1, *x.shape[2:]) for x in (obs, actions, log_probs, values[:-1], advantages)]

        def epoch(learner, key):
            order = jax.random.permutation(key, count * length).reshape(w["minibatches"], -1)
            return jax.lax.scan(descend, learner, [x[order] for x in rows])

        return (world, jax.lax.scan(epoch, learner, jax.random.split(order_key, w["epochs"]))[0]), None

    def train(key):
        keys = jax.random.split(key, 4)
        params = init_mlp(keys[0], (4, *w["hidden"], 2), 0.01), init_mlp(keys[1], (4, *w["hidden"], 1))
        world = jax.vmap(CartPole.reset)(jax.random.split(keys[2], count)), jnp.zeros(count, int)
        keys = jax.random.split(keys[3], w["steps"] // (count * length))
        return jax.lax.scan(iteration, (world, (params, optimizer.init(params))), keys)[0][1][0][0]

    @jax.jit
    def train_seeds(seed):
        return jax.vmap(train)(jax.random.split(jax.random.key(seed), w.get("seeds", 1)))

    @jax.jit
    def score(actors):
        return jnp.median(jax.vmap(lambda actor: mean_return(CartPole, lambda obs: net(actor, obs).argmax()))(actors))

    return lambda seed: jax.block_until_ready(train_seeds(seed)), score
