"""Recurrent agents: what is replayed is what was acted on."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import jaxrl
from jaxrl import replay
from jaxrl.envs import Step, from_jax
from jaxrl.envs.collecting import Collector, collect
from jaxrl.networks.cells import GRU, LSTM
from jaxrl.spaces import actions
from tests.agents.cases import init_learner
from tests.helpers import KEY, RAW, assert_identical, close, compilations, differ, large_copies, stop_at

FED = {"hidden": (8,), "memory_size": 8, "feed_action": True, "feed_reward": True, "sequence_length": 4}
REPLAY = FED | {"memory": "gru", "burn_in": 2, "buffer_size": 512, "batch_size": 64, "warmup_steps": 0}


class Drift(jaxrl.Record):
    """Noisy observations and rewards. It ends at random, and is cut short after `limit` steps."""

    discrete: bool = jaxrl.static(default=False)
    end_chance: float = 0.15
    limit: float = 7.0

    observation_space = Box(-np.inf, np.inf, (2,))

    @property
    def action_space(self):
        return Discrete(3, start=2) if self.discrete else Box(0.0, 4.0, (1,))

    def reset(self, key):
        return 0, jax.random.normal(key, (2,))

    def step(self, key, time, action):
        obs = jax.random.normal(key, (2,))
        ends = {"terminated": jax.random.uniform(jax.random.fold_in(key, 1)) < self.end_chance}
        return time + 1, Step(obs=obs, reward=obs[0] + action.sum(), truncated=time + 1 >= self.limit, **ends)


class Stacked(nn.RNNCellBase):
    def setup(self):
        self.cells = nn.OptimizedLSTMCell(5), nn.SimpleCell(3)

    def __call__(self, states, x):
        first, x = self.cells[0](states[0], x)
        second, x = self.cells[1](states[1], x)
        return (first, second), x

    @nn.nowrap
    def initialize_carry(self, key, shape):
        return tuple(cell.initialize_carry(key, shape) for cell in self.cells)


def drift(**fields):
    return from_jax(Drift(**fields), num_envs=4)


@jax.jit
def played(agent, learner, env):
    """Two rollouts of 12 steps, the second of which begins in mid-episode."""
    policy = agent.policy(learner, explore=True)
    begin = Collector(episodes=env.reset(KEY), memory=policy.init_memory(KEY, env.num_envs))
    rollout = collect(KEY, env, policy, begin, 24)[1]
    return jax.tree.map(lambda x: x[:12], rollout), jax.tree.map(lambda x: x[12:], rollout)


def test_acting_from_a_python_loop_is_one_compiled_call():
    agent = jaxrl.PPO(memory="gru", memory_size=3, hidden=())
    shapes = jax.eval_shape(lambda: agent.init_learner(KEY, jaxrl.make("CartPole-v1").spec))
    policy = agent.policy(jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes), explore=False)
    memory = policy.init_memory(KEY, 11)
    with compilations() as compiled:
        for _ in range(3):
            memory = policy.act(KEY, memory, np.zeros((11, 4), np.float32), first=np.zeros(11, bool)).memory
    assert compiled == ["jit(act)"]


def ready(agent, env):
    """Weights far from their small beginnings, so that the memory matters to every output."""
    rng = np.random.default_rng(0)

    def moved(path, x):
        is_kernel = x.ndim == 2 and "optimizer_state" not in jax.tree_util.keystr(path)
        return x + 0.3 * rng.normal(size=x.shape).astype("f") if is_kernel else x

    return jax.tree.map_with_path(moved, init_learner(agent, env.spec))


def outputs_in_update(agent, learner, batch):
    """What the losses are computed from, by part, as `extra_loss` is shown it; and what the update reports."""
    seen = {}

    def look(context):
        outputs = {name: value for name, value in context.outputs.items() if name != "distribution"}
        keep = functools.partial(seen.__setitem__, context.part)
        jax.debug.callback(keep, outputs | {"taken": context.batch.actions})
        return 0.0, {}

    out = jax.device_get(jax.jit(agent.replace(extra_loss=look).update)(KEY, learner, batch)[1])
    jax.effects_barrier()
    return jax.device_get(seen), out


@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "gru"},
        {"memory": "lstm", "shared_network": True},
        {"memory": Stacked(), "kl_coef": 1.0},
    ],
    ids=["gru", "lstm", "own"],
)
def test_ppo_replays_the_log_probabilities_of_acting_across_episode_ends(settings):
    agent, env = jaxrl.PPO(**FED, **settings), drift(discrete=settings["memory"] == "lstm")
    learner = ready(agent, env)
    _, rollout = played(agent, learner, env)
    assert rollout.terminated[:-1].any()
    assert rollout.truncated[:-1].any()
    assert not rollout.first[0].all()
    batch = jax.jit(agent.make_batch)(learner, rollout)
    seen, _ = outputs_in_update(agent, learner, batch)
    assert batch.log_probs.shape == (4, 12)
    close(np.sort(batch.log_probs.ravel()), np.sort(rollout.extras["log_prob"].ravel()), 0)
    close(seen["actor"]["log_probs"], batch.log_probs)
    close(seen["critic"]["values"], batch.values)

    # Which means something only if the memory matters, and is cleared.
    for name, wrong in (("first", False), ("states", 0.0), ("previous", 0.0)):
        memory = batch.memory | {
            name: jax.tree.map(functools.partial(jnp.full_like, fill_value=wrong), batch.memory[name])
        }
        assert approx_kl(agent, learner, batch.replace(memory=memory)) > 1e-5


approx_kl = jax.jit(lambda agent, learner, batch: agent.update(KEY, learner, batch)[1].metrics["approx_kl"])


def test_ppo_bootstraps_a_time_limit_as_if_the_episode_had_gone_on():
    agent = jaxrl.PPO(**FED, memory="gru", gamma=0.5).replace(sequence_length=12)
    cut, endless = drift(end_chance=0.0, limit=3.0), drift(end_chance=0.0, limit=99.0)
    learner = ready(agent, cut)
    short, long = (played(agent, learner, env)[0] for env in (cut, endless))
    expected = long.rewards[2] + 0.5 * jax.jit(agent.value)(learner, long)[3]
    close(jax.jit(agent.make_batch)(learner, short).targets[2], expected)


@functools.partial(jax.jit, static_argnums=3)
def sampled(agent, learner, rollouts, spec):
    state = agent.init(KEY, spec).replace(learner=learner)
    for rollout in rollouts:
        state = agent.store(state, rollout)
    return agent.make_buffer().sample(KEY, state.replay, 64).data


def steps_of(batch, rollouts):
    """The whole rollout, and where in it each step after the burn-in is. No two observations are equal."""
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *rollouts)
    matches = np.asarray(batch.obs[batch.burn_in : -1, :, 0])[..., None] == whole.obs[..., 0].ravel()
    return whole, np.divmod(matches.argmax(-1), 4), np.asarray(batch.mask[batch.burn_in :])


def test_sac_replays_the_log_probabilities_of_acting_from_stored_states():
    agent, env = jaxrl.SAC(**REPLAY, learning_rate=0.0), drift(discrete=True)
    learner = ready(agent, env)
    rollouts = played(agent, learner, env)
    batch = sampled(agent, learner, rollouts, env.spec)
    whole, where, real = steps_of(batch, rollouts)
    assert (batch.mask[0] & ~batch.first[0]).any()
    assert not batch.mask[0].all()
    seen, _ = outputs_in_update(agent, learner, batch)
    log_probs = np.take_along_axis(seen["actor"]["log_probs"], seen["actor"]["taken"][..., None], -1)[..., 0]
    close(log_probs[real], whole.extras["log_prob"][where][real])
    greedy = seen["actor"]["log_probs"].argmax(-1)[..., None]
    values = np.take_along_axis(seen["critic"]["q_values"].min(0), greedy, -1)[..., 0]
    close(values[real], np.asarray(jax.jit(agent.value)(learner, whole))[where][real])


@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_bootstraps_a_time_limit_as_if_the_episode_had_gone_on(n_step):
    agent = jaxrl.DQN(**REPLAY, gamma=0.5, n_step=n_step, epsilon=1.0)
    cut, endless = (drift(discrete=True, end_chance=0.0, limit=limit) for limit in (6.0, 99.0))
    learner = ready(agent, cut)
    learner = learner.replace(target=learner.target.replace(params=learner.critic.params))
    short, long = (played(agent, learner, env) for env in (cut, endless))
    batch = sampled(agent, learner, short, cut.spec)
    _, (time, env), _ = steps_of(batch, short)
    _, out = outputs_in_update(agent, learner, batch)

    # The window of the first episode's last two steps, by hand.
    q, rewards = np.asarray(jax.jit(agent.q_values)(learner, long[0])), np.asarray(long[0].rewards)
    last = rewards[5] + 0.5 * q[6].max(-1)
    targets = np.stack([rewards[4] + 0.5 * (q[5].max(-1) if n_step == 1 else last), last])
    errors = abs(targets - np.take_along_axis(q[4:6], long[0].actions[4:6, :, None] - 2, -1)[..., 0])
    chosen = time[0] == 4
    assert chosen.any()
    close(out.priorities[chosen], (0.9 * errors.max(0) + 0.1 * errors.mean(0))[env[0, chosen]])


def test_the_burn_in_changes_the_values_but_gets_no_gradient_and_padding_teaches_nothing():
    agent, env = jaxrl.DQN(**REPLAY), drift(discrete=True)
    learner = ready(agent, env)
    batch = sampled(agent, learner, played(agent, learner, env), env.spec)
    learned = jax.jit(lambda batch: agent.update(KEY, learner, batch))
    unread = ~batch.mask & ~jnp.roll(batch.mask, 1, 0).at[0].set(False)
    padded = batch.replace(obs=batch.obs.at[:-1].add(9.0 * unread[..., None]), rewards=batch.rewards + ~batch.mask)
    jax.tree.map(close, learned(padded), learned(batch))
    assert differ(learned(batch.replace(obs=batch.obs.at[0].add(1.0)))[1], learned(batch)[1])
    assert differ(learned(batch.replace(memory=None))[1], learned(batch)[1])

    def through(obs):
        model = agent.critic_model(env.spec)
        history = agent.prepare_batch(learner, batch.replace(obs=obs)).inputs
        return model.run(learner.critic.params, history)[-1].sum()

    assert (abs(jax.jit(jax.grad(through))(batch.obs)).sum((1, 2)) > 0).tolist() == [0, 0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("kind", [GRU, LSTM])
def test_a_built_in_cell_follows_its_equations(kind):
    rng, cell = np.random.default_rng(0), kind(size=2)
    h, c, x = rng.normal(size=(1, 2)), rng.normal(size=(1, 2)), rng.normal(size=(1, 2 * kind.gates))
    kernel, bias = rng.normal(size=(2, 2 * kind.gates)), rng.normal(size=2 * kind.gates)
    ours = cell.apply({"params": {"Dense_0": {"kernel": kernel, "bias": bias}}}, h if kind is GRU else (c, h), x)[1]
    a, b = np.split(x, kind.gates, 1), np.split(h @ kernel + bias, kind.gates, 1)
    gate = [
        1 / (1 + np.exp(-(a[i] + b[i] + (i == 1) * np.array([0, 3] if kind is GRU else 1)))) for i in range(kind.gates)
    ]
    if kind is GRU:
        close(ours, gate[1] * h + (1 - gate[1]) * np.tanh(a[2] + gate[0] * b[2]))
    else:
        close(ours, gate[3] * np.tanh(gate[1] * c + gate[0] * np.tanh(a[2] + b[2])))


def test_the_previous_action_is_one_hot_or_in_network_units():
    space = Dict(a=Box(0.0, 4.0, (1,)), b=Discrete(3, start=5), c=MultiDiscrete([2, 2]))
    assert actions.features(space, {"a": [3.0], "b": 6, "c": [1, 0]}).tolist() == [0.5, 0, 1, 0, 0, 1, 1, 0]


def test_a_buffer_of_ones_own_feeds_an_update_once_the_rollout_has_its_memories():
    agent, env, buffer = jaxrl.DQN(**REPLAY), drift(discrete=True), replay.SequenceBuffer(capacity=200, length=4)

    def loss(convert):
        learner = agent.init_learner(KEY, env.spec)
        rollout = convert(played(agent, learner, env)[0])
        one = jax.tree.map(lambda x: x[0, 0], rollout)
        state = buffer.add(buffer.init(obs=one.obs, action=one.actions, memory=one.memory, num_envs=4), rollout)
        return agent.update(KEY, learner, buffer.sample(KEY, state, batch_size=5).data)[1].priorities

    assert jax.eval_shape(lambda: loss(agent.for_replay)).shape == (5,)
    with pytest.raises(TypeError, match="for_replay"):
        jax.eval_shape(lambda: loss(lambda rollout: rollout))


@pytest.mark.parametrize("agent", [jaxrl.SAC(), jaxrl.TD3(memory="lstm"), jaxrl.MemoryDDPG(), jaxrl.PPO(memory="gru")])
def test_the_loop_traces_in_64_bit_mode(agent):
    with jax.enable_x64():
        assert jax.eval_shape(lambda: run_once(agent))[1]["step"].shape == (1,)


def test_nothing_is_learned_before_the_first_window_is_whole():
    agent, env = jaxrl.TD3(**REPLAY | RAW, l2_coef=1.0), drift(end_chance=0.0)
    state = jaxrl.start(KEY, agent, env, steps=100)
    waited, metrics = jaxrl.run(agent, env, state, iterations=3)
    assert not differ(waited.learner, state.learner)
    assert not metrics["critic_loss"].any()
    assert jaxrl.run(agent, env, waited, iterations=3)[1]["critic_loss"].all()


def test_the_warm_up_carries_the_memory_through_its_random_actions():
    agent, env = jaxrl.DQN(**REPLAY).replace(warmup_steps=96), drift(discrete=True)
    state = jaxrl.start(KEY, agent, env, steps=1000)
    batch = jax.jit(agent.make_buffer().sample, static_argnums=2)(KEY, state.agent.replay, 32).data
    assert batch.memory["states"]["critic"][0][~batch.first.any(0)].all()
    assert set(batch.actions.ravel().tolist()) == {2, 3, 4}


def test_a_recurrent_loop_copies_no_buffer_and_lowers_for_accelerators():
    agent, env = jaxrl.DQN(**REPLAY).replace(buffer_size=2**20, sampler=replay.Prioritized()), drift(discrete=True)
    state = jax.eval_shape(lambda: jaxrl.start(KEY, agent, env, steps=1000))
    run = jax.jit(lambda state: jaxrl.run(agent, env, state, iterations=3), donate_argnums=0)
    assert large_copies(run.lower(state), 2**20) == []
    assert "callback" not in run.trace(state).lower(lowering_platforms=("cuda", "tpu")).as_text()


def test_an_own_cell_resumes_loads_and_exports(tmp_path):
    cell, env = nn.GRUCell(4), drift()
    agent = jaxrl.SAC(**REPLAY).replace(memory=cell, warmup_steps=32, normalize_observations=True)
    whole = jaxrl.train(agent, env, steps=200, log_every=40)
    jaxrl.train(agent, env, steps=200, log_every=40, out=tmp_path, callbacks=[stop_at(120)])
    assert_identical(jaxrl.train(agent, env, steps=200, log_every=40, out=tmp_path).state, whole.state)
    with pytest.raises(ValueError, match="pass memory="):
        jaxrl.load_policy(tmp_path)
    policy = jaxrl.load_policy(tmp_path, memory=cell)
    with pytest.raises(TypeError, match="has memory"):
        policy(np.zeros(2))

    jaxrl.export(policy, tmp_path / "policy.jax")
    call = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes())).call
    begin = Collector(episodes=env.reset(KEY), memory=policy.init_memory(KEY, 4))
    rollout = jax.jit(lambda: collect(KEY, env, policy, begin, 12)[1])()
    memory = tuple(map(np.zeros_like, jax.tree.leaves(begin.memory)))
    for t in range(12):
        chosen, memory = call(rollout.obs[t], memory, rollout.first[t], rollout.last_rewards[t], np.uint32(t))
        close(chosen, rollout.actions[t])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jaxrl.PPO(memory="gur"), "did you mean 'gru'"),
        (lambda: jaxrl.PPO(memory=nn.GRUCell), "an instance of a linen cell"),
        (lambda: jaxrl.DQN(feed_action=True), "set memory"),
        (lambda: jaxrl.DQN(memory="gru", n_step=20), "stop at sequence_length"),
        (lambda: run_once(jaxrl.PPO(memory="gru", rollout_length=24)), r"sequence_length \(16\) must divide"),
        (lambda: run_once(jaxrl.PPO(memory="gru", rollout_length=8, minibatches=8)), r"sequence_length \(4\)"),
        (lambda: run_once(jaxrl.SAC(memory="gru", buffer_size=50)), "need at least 84"),
        (lambda: with_learner(lambda agent, learner: agent.value(learner, np.zeros(2))), "pass a Rollout"),
        (lambda: with_learner(lambda agent, learner: agent.update(KEY, learner, None)), "replay.Sequences"),
        (lambda: with_learner(lambda agent, learner: act(agent.policy(learner, explore=False))), "last_reward="),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mistake)


def run_once(agent):
    return jaxrl.run(agent, drift(), jaxrl.start(KEY, agent, drift(), steps=100), iterations=1)


def with_learner(use):
    agent = jaxrl.TD3(**REPLAY)
    return use(agent, agent.init_learner(KEY, drift().spec))


def act(policy):
    return policy.act(KEY, policy.init_memory(KEY, 1), np.zeros((1, 2)))
