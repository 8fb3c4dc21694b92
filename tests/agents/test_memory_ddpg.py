"""Each part of memory-state DDPG's update, against losses written out with the public policy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import losses, replay
from tests.agents.test_memory import drift, played, ready
from tests.helpers import KEY, RAW, close, differ, large_copies

pytestmark = pytest.mark.xdist_group("memory-ddpg")
ENV = drift(end_chance=0.0, limit=6.0)
AGENT = jaxrl.MemoryDDPG(
    hidden=(8,),
    activation="tanh",
    memory_size=3,
    sequence_length=3,
    batch_size=6,
    buffer_size=400,
    warmup_steps=0,
    gamma=0.5,
    optimizer=optax.sgd,
    learning_rate=0.0,
    actor_learning_rate=1.0,
    writer_learning_rate=0.5,
    write_noise=0.3,
    validation_share=0.0,
    unsaturate=False,  # So that the updates follow true gradients.
    **RAW,
)


@functools.cache
def case():
    """A learner, and two whole windows with made-up saved gradients."""
    learner = ready(AGENT, ENV)
    rollout = jax.device_get(AGENT.for_replay(played(AGENT, learner, ENV)[0]))
    part = jax.tree.map(lambda x: x[2:5, :2], rollout)
    obs = jax.tree.map(lambda x: x[2:6, :2], rollout.obs)
    obs["gradient"] = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f")
    fields = {name: getattr(part, name) for name in ("actions", "rewards", "terminated", "truncated", "first")}
    return learner, replay.Sequences(obs=obs, mask=np.ones((3, 2), bool), **fields)


def by_hand(weights, nudges, *, zero_first=False, last_only=False):
    """J, B and G, in a Python loop over the window."""
    learner, batch = case()

    def q(critic, *inputs):
        return AGENT._q(learner, critic, *inputs)

    online, target = AGENT._policy(learner, weights), AGENT._policy(learner, learner.target.params)
    obs, memory, j, b = batch.obs["obs"], batch.obs["memory"][0] * (not zero_first), 0.0, 0.0
    for t in range(3):
        memory += nudges[t]
        action, write = online.step(obs[t], memory)
        seen = jax.lax.stop_gradient(memory) if last_only and t < 2 else memory
        j -= q(learner.critic.params, obs[t], seen, action, write).sum() / 6
        goal = batch.rewards[t] + 0.5 * q(
            learner.target.params["critic"], obs[t + 1], write, *target.step(obs[t + 1], write)
        )
        taken = batch.actions[t] / 2 - 1
        b += (
            10 * ((q(learner.critic.params, obs[t], memory, taken, write) - jax.lax.stop_gradient(goal)) ** 2).sum() / 6
        )
        memory = write
    return jnp.stack([j, b, (write * batch.obs["gradient"][3]).sum() / 6])


@functools.cache
def slopes(**options):
    """Of J, B and G, on a first axis."""
    weights = {part: case()[0].weights[part] for part in ("actor", "writer")}
    return jax.jit(jax.jacrev(functools.partial(by_hand, **options), (0, 1)))(weights, jnp.zeros((3, 2, 3)))


@pytest.mark.parametrize(
    ("settings", "actor", "writer", "options"),
    [
        ({}, (1, 0, 0), (1, 1, 1), {}),
        ({"writer_loss": "policy", "actor_loss": "both"}, (1, 1, 1), (1, 0, 0), {}),
        ({"writer_loss": "bellman", "saved_gradients": False, "shared_optimizer": True}, (1, 0, 0), (0, 1, 0), {}),
        (
            {"stored_first_memory": False, "last_step_only": True},
            (1, 0, 0),
            (1, 1, 1),
            {"zero_first": True, "last_only": True},
        ),
    ],
)
def test_each_part_follows_the_gradient_of_its_own_losses_and_the_critic_of_none(settings, actor, writer, options):
    agent, (learner, batch) = AGENT.replace(**settings), case()
    if agent.shared_optimizer:
        both = {part: learner.weights[part] for part in ("actor", "writer")}
        learner = learner.replace(policy={"actor": learner.policy["actor"].replace(params=both)})
    after, out = jax.jit(agent.update)(KEY, learner, batch)
    at_weights, at_memories = slopes(**options)
    for part, shares, rate in (("actor", actor, 1.0), ("writer", writer, 1.0 if agent.shared_optimizer else 0.5)):
        for new, old, slope in zip(
            *map(jax.tree.leaves, (after.weights[part], learner.weights[part], at_weights[part])), strict=True
        ):
            close(new, old - rate * np.tensordot(shares, slope, 1), 1e-4)
    close(out.gradients, 6 * np.tensordot(writer, at_memories, 1), 1e-4)
    assert all(leaf[1].any() for leaf in jax.tree.leaves(at_weights))
    assert not differ(after.critic.params, learner.critic.params)


update = jax.jit(lambda agent, learner, batch: agent.update(KEY, learner, batch))


def test_the_critic_learns_from_stored_values_and_each_decay_acts_on_its_own_kernels():
    learner, batch = case()
    agent = AGENT.replace(learning_rate=0.1, l2_coef=0.0, writer_l2_coef=0.0, tau=0.25)
    after, out = update(agent, learner, batch)
    obs, memory, target = batch.obs["obs"], batch.obs["memory"], AGENT._policy(learner, learner.target.params)

    def loss(critic):
        next_q = AGENT._q(
            learner, learner.target.params["critic"], obs[1:], memory[1:], *target.step(obs[1:], memory[1:])
        )
        q = AGENT._q(learner, critic, obs[:-1], memory[:-1], batch.actions / 2 - 1, memory[1:])
        return 0.5 * ((batch.rewards + 0.5 * next_q - q) ** 2).mean()

    value, slope = jax.jit(jax.value_and_grad(loss))(learner.critic.params)
    close(out.metrics["critic_loss"], value)
    jax.tree.map(lambda new, old, g: close(new, old - 0.1 * g), after.critic.params, learner.critic.params, slope)
    jax.tree.map(
        lambda t, new, old: close(t, 0.25 * new + 0.75 * old), after.target.params, after.weights, learner.target.params
    )

    decayed, _ = update(agent.replace(writer_l2_coef=0.2), learner, batch)
    assert not differ(decayed.weights["actor"], after.weights["actor"])
    for new, plain, old in zip(*(jax.tree.leaves(x.weights["writer"]) for x in (decayed, after, learner)), strict=True):
        close(new, plain - 0.5 * 0.2 * old * (old.ndim == 2))


def test_the_writers_losses_send_no_gradient_to_targets_or_saved_gradients():
    def bellman(q, next_q):
        return losses.memory_bellman(q_values=q, rewards=1.0, discounts=0.5, next_target_q_values=next_q)

    def saved(writes, gradients):
        return losses.memory_saved_gradient(writes=writes, gradients=gradients)

    assert jax.value_and_grad(bellman, (0, 1))(1.0, 4.0) == (4.0, (-4.0, 0.0))
    close(np.stack(jax.grad(saved, (0, 1))(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0]))), [[3, 4], [0, 0]])
    with pytest.raises(ValueError, match="gradients has shape"):
        saved(np.zeros((2, 3)), np.zeros(3))


def stored(agent, iterations):
    """A rollout of two episodes in each environment, and what replay holds for the successor of each of its steps."""

    @jax.jit
    def run(learner):
        rollout, later = played(agent, learner, ENV)
        state = agent.store(agent.init(KEY, ENV.spec).replace(learner=learner), rollout)
        nothing = jax.tree.map(lambda x: x[:1], later).replace(valid=jnp.zeros((1, 4), bool))
        keys = jax.random.split(KEY, iterations)
        state, _ = jax.lax.scan(lambda state, key: agent.learn(key, state, nothing, 0.0), state, keys)
        ids = 100 * jnp.arange(4) + jnp.array([[0], [3], [4], [7]])
        found = agent.make_buffer().read(state.replay, ids.ravel(), "obs", shift=1)[0]
        return rollout, jax.tree.map(lambda x: x.reshape(3, 4, 4, -1).swapaxes(0, 1).reshape(12, 4, -1), found)

    return run(case()[0])


@pytest.mark.parametrize(
    ("settings", "renews", "saves"),
    [
        ({"write_back": False, "saved_gradients": False}, False, False),
        ({}, True, True),
        ({"write_back": False, "saved_gradients": False, "refresh_period": 300}, True, False),
    ],
    ids=["neither", "write-back", "refresh"],
)
def test_stored_memories_are_the_writes_until_the_clean_policy_renews_them(settings, renews, saves):
    agent = AGENT.replace(actor_learning_rate=0.0, writer_learning_rate=0.0, **settings)
    rollout, found = stored(agent, iterations=300)
    clean = played(agent.replace(write_noise=0.0), case()[0], ENV)[0]
    assert differ(clean.extras, rollout.extras)
    close(found["memory"], clean.extras if renews else rollout.extras)
    assert found["gradient"][:5].all() == found["gradient"].any() == saves
    assert not found["gradient"][5::6].any()


def test_held_out_episodes_give_validation_losses_and_are_not_trained_on():
    agent, env = AGENT.replace(validation_share=0.25, actor_learning_rate=0.0, writer_learning_rate=0.0), ENV
    state, metrics = jaxrl.run(agent, env, jaxrl.start(KEY, agent, env, steps=1000), iterations=48)
    buffer, buffers = agent.make_buffer(), (state.agent.replay, state.agent.held_out)
    assert [buffer.size(each) for each in buffers] == [24 * 4, 8 * 4]
    trained, held = (set(buffer.sample(KEY, each, 999).data.rewards.ravel().tolist()) for each in buffers)
    assert not trained & held
    assert (metrics["validation_bellman_loss"] > 0).tolist() == [False] * 2 + [True] * 46


def test_its_loop_copies_no_buffer_and_lowers_for_accelerators():
    agent = AGENT.replace(buffer_size=2**20, validation_share=0.5, refresh_period=2**17, sampler=replay.Prioritized())
    state = jax.eval_shape(lambda: jaxrl.start(KEY, agent, ENV, steps=1000))
    run = jax.jit(lambda state: jaxrl.run(agent, ENV, state, iterations=3), donate_argnums=0)
    assert large_copies(run.lower(state), 2**19) == []
    assert "callback" not in run.trace(state).lower(lowering_platforms=("cuda", "tpu")).as_text()


def test_high_low_rewards_the_last_action_times_the_first_observation():
    env = jaxrl.make("HighLow-v0", num_envs=64)
    episodes = env.reset(KEY)
    signs, step = episodes.obs[:, 0], jax.jit(env.step)
    assert set(signs.tolist()) == {-1, 1}
    for time in range(1, 26):
        episodes, outcome = step(KEY, episodes, np.full((64, 1), 0.5))
        close(outcome.reward, 0.5 * signs * (time == 25))
        assert not outcome.obs.any()
        assert (outcome.terminated == (time == 25)).all()


@pytest.mark.parametrize(("name", "kept"), [("CartPole", [0, 2]), ("Pendulum", [0, 1])])
def test_hiding_the_velocities_changes_nothing_else(name, kept):
    full, hidden = jaxrl.make(f"{name}-v1"), jaxrl.make(f"{name}NoVel-v1")
    action = np.ones((1, *full.action_space.shape), full.action_space.dtype)
    ours, theirs = (env.step(KEY, env.reset(KEY), action)[1] for env in (hidden, full))
    assert not differ(ours, theirs.replace(obs=theirs.obs[:, kept]))
    assert hidden.max_episode_steps == full.max_episode_steps
