"""Memories that take a whole sequence at once, and hidden states that are too large to keep for every step."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from scipy.special import expit, softmax

import jaxrl
from jaxrl.envs import from_gymnasium
from jaxrl.envs.collecting import Collector, collect
from jaxrl.networks import MinGRU, Transformer
from tests.agents.abilities import AGENTS
from tests.agents.test_memory import FED, REPLAY, drift, outputs_in_update, played, run_once, steps_of
from tests.helpers import KEY, close, stop_at

pytestmark = pytest.mark.slow

MINGRU, TRANSFORMER = MinGRU(size=9, layers=2), Transformer(size=5, layers=2, heads=2, window=2)
ONE_LAYER = TRANSFORMER.clone(layers=1, window=5)
ONE_LAYER_EACH = [MINGRU.clone(layers=1), ONE_LAYER]


class Window(nn.Module):
    """A stepwise cell that attends to its latest inputs."""

    window: int
    size: int

    @nn.compact
    def __call__(self, window, x):
        x = nn.Dense(self.size)(x)
        window = jnp.concatenate([window[:, 1:], x[:, None]], axis=1)
        weights = nn.softmax(jnp.einsum("bd,btd->bt", nn.Dense(self.size)(x), window) / self.size)
        return window, jnp.einsum("bt,btd->bd", weights, window)

    @nn.nowrap
    def initialize_carry(self, key, shape):
        return jnp.zeros((shape[0], self.window, self.size))


def random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)


def random_learner(agent, spec):
    """With random weights and neutral statistics, which cost no compilation."""

    def neutral(path, x):
        return np.full(x.shape, "var" in jax.tree_util.keystr(path), x.dtype)

    shapes = jax.eval_shape(lambda: agent.init_learner(KEY, spec))
    return jax.tree.map_with_path(
        lambda path, x, drawn: drawn if ".params" in jax.tree_util.keystr(path) else neutral(path, x),
        shapes,
        random_like(shapes),
    )


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def mingru_by_hand(cell, params, episode):
    x, pairs = linear(params["embedding"], episode), 2 * cell.rotary
    for layer in range(cell.layers):
        u, p, f = np.split(linear(params[f"layer_{layer}"], x), [9, 18], axis=1)
        f = expit(f - np.r_[[3.0] * pairs, np.linspace(0, 4, 9 - 2 * pairs)])
        f, h = np.c_[f[:, :pairs], f], np.zeros(9)
        for t in range(len(x)):
            if cell.rotary:
                turned = (h[:2] + 1j * h[2:4]) * np.exp(1j * np.pi * np.array([1, 2]) / 3)
                h = np.r_[turned.real, turned.imag, h[4:]]
            h = (1 - f[t]) * h + f[t] * u[t]
            x[t] = expit(p[t]) * h + (1 - expit(p[t])) * x[t]
    return x


def transformer_by_hand(cell, params, episode):
    def normalize(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    def gate(own, x, y):
        of_y, of_x = np.split(linear(own["input"], y.clip(0)), 3, 1), np.split(linear(own["stream"], x), 2, 1)
        r, z = expit(of_y[0] + of_x[0]), expit(of_y[1] + of_x[1] - 2)
        return (1 - z) * x + z * np.tanh(of_y[2] + linear(own["candidate"], r * x))

    def attend(own, x, t, head):
        seen = np.arange(max(t - cell.window, 0), t + 1)
        query, keys = x[t] @ own["query"][:, head], x[seen] @ own["key"][:, head]
        scores = keys @ (query + own["content_bias"][head])
        scores += own["positions"][cell.window + seen - t, head] @ (query + own["position_bias"][head])
        return softmax(scores / np.sqrt(len(query))) @ x[seen] @ own["value"][:, head]

    x = linear(params["embedding"], episode)
    for i in range(cell.layers):
        own = params[f"attention_{i}"]
        heads = [np.concatenate([attend(own, normalize(x), t, h) for h in range(cell.heads)]) for t in range(len(x))]
        x = gate(params[f"attention_gate_{i}"], x, linear(own["output"], np.array(heads)))
        hidden = linear(params[f"hidden_{i}"], normalize(x)).clip(0)
        x = gate(params[f"mlp_gate_{i}"], x, linear(params[f"output_{i}"], hidden))
    return x


@pytest.mark.parametrize(
    ("cell", "by_hand"),
    [(MINGRU, mingru_by_hand), (MINGRU.clone(rotary=False), mingru_by_hand), (TRANSFORMER, transformer_by_hand)],
    ids=["mingru", "unrotated", "transformer"],
)
def test_steps_and_whole_sequences_follow_the_equations(cell, by_hand):
    inputs, first = np.random.default_rng(1).normal(size=(11, 3, 4)).astype("f"), np.zeros((11, 3), bool)
    first[[1, 2, 7], 1] = first[[3, 9], 2] = True
    blank = cell.initialize_carry(KEY, (3, 4))
    variables = random_like(jax.eval_shape(cell.init, KEY, blank, inputs[0]))
    episodes = [np.split(inputs[:, i], first[:, i].nonzero()[0]) for i in range(3)]
    expected = np.stack([np.concatenate([by_hand(cell, variables["params"], x) for x in own]) for own in episodes], 1)

    @jax.jit
    def run():
        state, early = cell.apply(variables, blank, inputs[:2], first[:2], method="unroll")
        state, middle = cell.apply(variables, state, inputs[2:9], first[2:9], method="unroll")
        state = jaxrl.arrays.select(first[9], blank, state)
        _, late = jax.lax.scan(lambda state, x: cell.apply(variables, state, x), state, inputs[9:])
        return jnp.concatenate([early, middle, late])

    close(run(), expected)


@jax.jit
def rollout_and_stepped_values(agent, learner, env):
    """12 steps that begin in mid-episode, and the critic on `obs` and on `next_obs`, one step at a time."""
    policy = agent.policy(learner, explore=True)

    def value(memory, obs, first, reward):
        one = jax.tree.map(lambda x: x[None], {"memory": memory, "obs": obs, "first": first, "last_rewards": reward})
        unused = dict.fromkeys(("actions", "rewards", "terminated", "truncated", "next_obs"))
        return agent.value(learner, jaxrl.Rollout(**one, **unused))[0]

    def step(now, key):
        after, row, _ = collect(key, env, policy, now, 1)
        row = jax.tree.map(lambda x: x[0], row)
        both = (
            (now.memory, row.obs, row.first, row.last_rewards),
            (after.memory, row.next_obs, np.zeros(4, bool), row.rewards),
        )
        return after, (row, jax.vmap(value)(*jax.tree.map(lambda *x: jnp.stack(x), *both)))

    begin = Collector(episodes=env.reset(KEY), memory=policy.init_memory(KEY, 4))
    rollout, values = jax.tree.map(lambda x: x[3:], jax.lax.scan(step, begin, jax.random.split(KEY, 15))[1])
    states = rollout.memory.states
    kept = states if type(states) is dict else jax.tree.map(lambda x: x[:1], states)
    return rollout.replace(memory=rollout.memory.replace(states=kept)), values[:, 0], values[:, 1]


@pytest.mark.parametrize("cell", [*ONE_LAYER_EACH, Window(1025, 4)], ids=lambda x: type(x).__name__)
def test_ppo_learns_from_what_stepping_gave_across_both_kinds_of_episode_end(cell):
    agent, env = jaxrl.PPO(**FED, memory=cell, shared_network=True, gamma=0.5, gae_lambda=0.0), drift(end_chance=0.2)
    agent = agent.replace(normalize_rewards=False)
    learner = random_learner(agent, env.spec)
    rollout, values, next_values = jax.device_get(rollout_and_stepped_values(agent, learner, env))
    assert rollout.terminated[:-1].any()
    assert rollout.truncated[:-1].any()
    assert (rollout.first & rollout.ended).any()
    assert not rollout.first[::4].all(1).any()

    def in_time(x):
        return np.concatenate(np.split(x, 3, axis=1))

    batch = jax.jit(agent.make_batch)(learner, rollout)
    close(in_time(batch.targets), rollout.rewards + 0.5 * ~rollout.terminated * next_values)
    seen, _ = outputs_in_update(agent, learner, batch)
    close(in_time(seen["critic"]["values"]), values)
    close(in_time(seen["actor"]["log_probs"]), rollout.extras["log_prob"])


@pytest.mark.parametrize("cell", [MINGRU.clone(layers=1), TRANSFORMER], ids=lambda x: type(x).__name__)
def test_replayed_windows_give_the_values_of_acting_after_a_padded_burn_in(cell):
    agent, env = jaxrl.DQN(**REPLAY).replace(memory=cell), drift(discrete=True, end_chance=0.05, limit=14.0)
    learner, model = random_learner(agent, env.spec), agent.critic_model(env.spec)

    @jax.jit
    def run():
        policy, state = agent.policy(learner, explore=True), agent.init(KEY, env.spec)
        begin = Collector(episodes=env.reset(KEY), memory=policy.init_memory(KEY, 4))
        rollout = collect(KEY, env, policy, begin, 24)[1]
        batch = agent.make_buffer().sample(KEY, agent.store(state, rollout).replay, 64).data
        replayed = model.run(learner.critic.params, agent.prepare_batch(learner, batch).inputs)
        whole = model.run(learner.critic.params, agent.model_inputs(learner, rollout)[1])
        return rollout.replace(memory=None), batch, replayed, whole

    rollout, batch, replayed, whole = jax.device_get(run())
    _, where, real = steps_of(batch, [rollout])
    assert (batch.mask[0] & ~batch.first[0]).any()
    assert not batch.mask[0].all()
    assert not real.all()
    assert ("states" in batch.memory) == (cell is not TRANSFORMER)
    close(replayed[real], whole[where][real])


class Noise(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        ending = self.np_random.integers(10)
        return self.np_random.uniform(-1, 1, 2).astype("f"), float(action), ending == 0, ending == 1, {}


def test_a_transformer_replays_padded_python_environments_and_resumes_and_loads(tmp_path):
    agent = jaxrl.PPO(**FED, memory=ONE_LAYER, shared_network=True, rollout_length=8, epochs=1, minibatches=1)
    agent = agent.replace(learning_rate=0.0, normalize_observations=False, normalize_rewards=False)
    agent = agent.replace(clip=1e-5)  # So any probability that differs from acting's counts as clipped.
    for callbacks in ([stop_at(64)], []):
        env = from_gymnasium(SyncVectorEnv([Noise] * 4))
        result = jaxrl.train(agent, env, steps=128, log_every=32, out=tmp_path, callbacks=callbacks, progress=False)
    assert not np.any(result.history["clip_fraction"])
    assert jaxrl.load_policy(tmp_path).model.cell == ONE_LAYER


@pytest.mark.parametrize("cell", ONE_LAYER_EACH, ids=lambda x: type(x).__name__)
def test_an_exported_policy_acts_alike(cell, tmp_path):
    agent, env = jaxrl.PPO(**FED, memory=cell), drift()
    policy = agent.policy(random_learner(agent, env.spec), explore=False)
    jaxrl.export(policy, tmp_path / "policy.jax", platforms=("cpu",))
    call = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes())).call
    memory = policy.init_memory(KEY, 3)
    carried = tuple(map(np.ones_like, jax.tree.leaves(memory)))
    for t, obs in enumerate(np.random.default_rng(0).normal(size=(8, 3, 2)).astype("f")):
        first, reward = t % np.array([3, 4, 99]) == 0, obs[:, 0]
        decision = policy.act(KEY, memory, obs, first=first, last_reward=reward)
        (action, carried), memory = call(obs, carried, first, reward, np.uint32(t)), decision.memory
        jax.tree.map(close, (action, list(carried)), (decision.action, jax.tree.leaves(memory)))


@pytest.mark.parametrize("cell", ONE_LAYER_EACH, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("name", [name for name, entry in AGENTS.items() if "GRU" in entry.abilities])
def test_every_agent_with_memory_traces(name, cell):
    small = {"hidden": (), "rollout_length": 4, "sequence_length": 2, "minibatches": 1, "n_step": 1, "warmup_steps": 0}
    agent, env = AGENTS[name].agent(small | {"critics": 2}, memory=cell), jaxrl.make(AGENTS[name].task, num_envs=2)
    run = jax.eval_shape(lambda: jaxrl.run(agent, env, jaxrl.start(KEY, agent, env, steps=100), iterations=1))
    assert run[1]["step"].shape == (1,)


@pytest.mark.parametrize("cell", [Window(128, 256), Transformer(size=256, window=128)], ids=["own", "built-in"])
def test_attention_over_128_steps_needs_under_a_gigabyte(cell):
    """Keeping the windows of all steps takes 2.1 GB for each layer."""
    env = jaxrl.make("CartPoleNoVel-v1", num_envs=64)
    agent = jaxrl.PPO(memory=cell, rollout_length=128, sequence_length=64, minibatches=8, epochs=1)
    state = jax.eval_shape(lambda: jaxrl.start(KEY, agent, env, steps=10**6))
    program = jax.jit(lambda state: jaxrl.run(agent, env, state, iterations=1)).lower(state).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


class KeepsEveryState(nn.GRUCell):
    def unroll(self, state, inputs, first):
        return (jnp.broadcast_to(state, (len(inputs), *state.shape)),) * 2


def value_of_later_steps():
    agent = jaxrl.PPO(**FED, memory=ONE_LAYER)
    learner = random_learner(agent, drift().spec)
    return agent.value(learner, played(agent, learner, drift())[1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Transformer(window=0), "window must be at least 1"),
        (lambda: MinGRU(layers=1.5), "layers must be a whole number"),
        (lambda: run_once(jaxrl.PPO(memory=KeepsEveryState(3))), "unroll must give the last state"),
        (lambda: run_once(jaxrl.DDPG(memory=Window(1000, 1000), buffer_size=10**7)), "8,000,000 bytes of the memory"),
        (value_of_later_steps, "its first step only"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mistake)
