"""MAML's gradients against a NumPy version of its objective, and how it meets the loop."""

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import jaxrl
from jaxrl.envs import PointGoal, from_jax
from jaxrl.envs.families import Family
from tests.helpers import KEY, close, finite_differences

TINY = jaxrl.MAML(hidden=(), tasks=2, rollout_length=3, gamma=0.5, inner_learning_rate=0.05, clip=0.1, epochs=1)
TINY = TINY.replace(optimizer=optax.sgd, learning_rate=1.0, max_grad_norm=None, normalize_advantages=False)
ENV = jaxrl.make("PointGoal-v0", num_envs=8, speed=1.0)


def advantages(rewards):
    totals = np.array([sum(0.5**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(rewards))])
    return totals - totals.mean(1, keepdims=True)


def ratios(weights, rollout):
    """`weights` are a linear policy's bias, kernel and log-scale, end to end."""
    loc = rollout.obs @ weights[2:6].reshape(2, 2) + weights[:2]
    log_probs = stats.norm.logpdf(rollout.extras["sample"], loc, np.exp(weights[6:])).sum(-1)
    return np.exp(log_probs - rollout.extras["log_prob"])


def adapted(weights, rollout):
    slope = finite_differences(lambda w: (ratios(w, rollout) * advantages(rollout.rewards)).mean(), weights, 1e-4)
    return weights + 0.05 * slope


def meta_loss(weights, batch, adapt=adapted):
    losses = []
    for task in range(2):
        *inner, last = jax.tree.map(lambda x, task=task: np.asarray(x[task], float), batch)
        own = weights
        for rollout in inner:
            own = adapt(own, rollout)
        ratio, gain = ratios(own, last), advantages(last.rewards) / advantages(last.rewards).std()
        losses.append(-np.minimum(ratio * gain, ratio.clip(0.9, 1.1) * gain).mean())
    return np.mean(losses)


def flat(learner):
    return np.asarray(ravel_pytree(learner.actor.params)[0], float)


@jax.jit
def tried(agent, learner):
    def on_task(key):
        family, keys = Family(env=ENV), jax.random.split(key, agent.rollouts)
        policy = agent.policy(learner, explore=True)
        return [family.collect(own, family.draw(key), policy, num_envs=4, length=3)[0] for own in keys]

    return jax.vmap(on_task)(jax.random.split(KEY, 2))


@pytest.mark.parametrize("inner_steps", [1, 2])
def test_the_meta_gradient_matches_finite_differences_and_is_of_second_order(inner_steps):
    agent = TINY.replace(inner_steps=inner_steps)
    learner = agent.init_learner(KEY, ENV.spec)
    batch, weights = tried(agent, learner), flat(learner)
    gradient = weights - flat(jax.jit(agent.update)(KEY, learner, batch)[0])
    close(gradient, finite_differences(lambda w: meta_loss(w, batch), weights, 1e-4), 1e-3)

    def first_order(own, rollout):
        return own + adapted(weights, rollout) - weights

    assert np.abs(gradient - finite_differences(lambda w: meta_loss(w, batch, first_order), weights, 1e-4)).max() > 0.02


def test_an_inner_step_follows_the_policy_gradient():
    learner = TINY.init_learner(KEY, ENV.spec)
    rollout = jax.tree.map(lambda x: x[0], tried(TINY, learner)[0])
    step = adapted(flat(learner), rollout := jax.device_get(rollout)) - flat(learner)
    for normalize, scale in ((False, 1.0), (True, advantages(rollout.rewards).std())):
        after = jax.jit(TINY.replace(normalize_advantages=normalize).inner_update)(learner, rollout)
        close(flat(after) - flat(learner), step / scale, 1e-4)


class Paying(PointGoal):
    """Pays `goal_x` at each step, which in a task that is drawn is `goal_y`."""

    def sample_task(self, key):
        return self.replace(goal_x=self.goal_y)

    def step(self, key, state, action):
        return state, jaxrl.envs.Step(obs=state, reward=self.goal_x)


@pytest.mark.xdist_group("maml")
def test_every_collection_counts_and_is_on_a_drawn_task():
    env = from_jax(Paying(goal_x=-5.0, goal_y=0.7), num_envs=8, max_episode_steps=2)
    result = jaxrl.train(TINY, env, steps=90, log_every=1, progress=False)
    assert result.history["step"].tolist() == [48, 96]
    assert result.history["episodes"].tolist() == [8, 8]
    for name in ("episode_return", "return_before", "return_after"):
        close(result.history[name], np.array([1.4, 1.4]))
    close(result.history["grad_norm"], np.zeros(2), 0.05)  # Equal returns teach nothing.


@pytest.mark.xdist_group("maml")
def test_a_bad_reward_is_named():
    env = from_jax(Paying(goal_y=np.nan), num_envs=8, max_episode_steps=2)
    with pytest.raises(jaxrl.TrainingError, match="reward became NaN or infinite at step 8"):
        jaxrl.train(TINY, env, steps=90, progress=False)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda: jaxrl.make("Pendulum-v1", num_envs=8), {}, "Pendulum is one task, not a family"),
        (lambda: jaxrl.make("Pendulum-v1", backend="gymnasium"), {}, "needs a JAX environment"),
        (lambda: ENV.resized(2), {}, "each of the 2 tasks needs the same number, and at least 2"),
        (lambda: ENV.resized(5), {}, "num_envs is 5"),
        (lambda: ENV, {"workers": 2}, "takes no workers"),
    ],
)
def test_what_it_cannot_train_on_is_refused(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.train(TINY, env(), steps=100, **options)


def test_adapt_refuses_another_agent_other_spaces_and_one_instance():
    learner = TINY.init_learner(KEY, ENV.spec)
    for agent, env, message in [
        (jaxrl.PPO(), ENV, "needs a MAML agent"),
        (TINY, jaxrl.make("Pendulum-v1"), "observation_space is"),
        (TINY, ENV.resized(1), "at least 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jaxrl.adapt(agent, learner, env)
