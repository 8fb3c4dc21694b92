"""One run over two CPU devices."""

import re
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.vector import SyncVectorEnv
from jax.sharding import PartitionSpec

import jaxrl
from jaxrl import data, parallel, presets, replay
from jaxrl.agents import update_normalizers
from jaxrl.envs import Step, from_gymnasium, from_jax
from jaxrl.loop import data_parallel
from tests.agents.abilities import ONLINE
from tests.agents.own_agents import CuriousPPO, SoftQ
from tests.agents.test_memory import drift, played, ready
from tests.helpers import KEY, Count, assert_identical, close, differ, large_copies, stop_at
from tests.host.python_envs import Counter
from tests.training import test_info

MESH, SPLIT, WHOLE = data_parallel.mesh_of(2), PartitionSpec(parallel.AXIS), PartitionSpec()
SGD = {"hidden": (8,), "optimizer": optax.sgd, "learning_rate": 0.1, "max_grad_norm": 0.5}
SGD |= {"normalize_observations": True, "normalize_rewards": True}
REPLAY = SGD | {"batch_size": 32, "buffer_size": 1024, "warmup_steps": 32, "sampler": replay.Prioritized()}
MEMORY = {"memory_size": 4, "sequence_length": 4}
AGENTS = {
    "ppo": (jaxrl.PPO(**SGD, rollout_length=8, epochs=2, minibatches=2, kl_coef=1.0, target_kl=0.003), False),
    "ppo-gru": (jaxrl.PPO(**SGD, **MEMORY, memory="gru", rollout_length=8, epochs=1, minibatches=2), True),
    "appo": (jaxrl.APPO(**SGD, rollout_length=8, epochs=2, kl_coef=1.0), True),
    "dqn-gru": (jaxrl.DQN(**REPLAY, **MEMORY, memory="gru"), True),
    "sac": (jaxrl.SAC(**REPLAY), False),
    "td3": (jaxrl.TD3(**REPLAY, policy_delay=1, parameter_noise=0.1), False),
    "memoryddpg": (jaxrl.MemoryDDPG(**REPLAY, **MEMORY), False),
}
EACH = pytest.mark.parametrize(("agent", "discrete"), AGENTS.values(), ids=AGENTS)
VARIANTS = {
    "rainbow": (jaxrl.Rainbow(**REPLAY), True),
    "iqn": (jaxrl.IQN(**REPLAY), True),
    "td3bc": (jaxrl.TD3BC(**REPLAY, policy_delay=1), False),
}


def batch_for(agent, learner, env):
    """With filler steps or padding, of which the two halves have unequal shares."""
    rollout = played(agent, learner, env)[0]
    if hasattr(agent, "store"):
        return agent.sample_batch(KEY, agent.store(agent.init(KEY, env.spec).replace(learner=learner), rollout))
    rollout = rollout.replace(valid=jnp.ones((12, 4), bool).at[9:, 0].set(False))
    return agent.make_batch(learner, rollout) if isinstance(agent, jaxrl.PPO) else rollout


@pytest.mark.parametrize(("agent", "discrete"), (AGENTS | VARIANTS).values(), ids=AGENTS | VARIANTS)
def test_a_sharded_update_equals_the_one_device_update_on_the_same_batch(agent, discrete):
    env = drift(discrete=discrete)
    learner = ready(agent, env)
    batch = jax.jit(batch_for)(agent, learner, env)
    is_flat = jnp.ndim(getattr(batch, "targets", None) if isinstance(agent, jaxrl.PPO) else batch.rewards) == 1

    def layout(path, leaf):
        has_no_time = is_flat or (isinstance(batch, replay.Sequences) and path[0].name in ("memory", "weights"))
        return SPLIT if has_no_time else PartitionSpec(None, parallel.AXIS)

    def update(batch):
        after, out = agent.update(KEY, learner, batch)
        return jax.tree.map(lambda x: x[None], (after, parallel.mean(out.metrics)))

    given = (jax.tree.map_with_path(layout, batch),)
    both = jax.jit(jax.shard_map(update, mesh=MESH, in_specs=given, out_specs=SPLIT, check_vma=False))(batch)
    alone = jax.jit(update)(batch)
    assert differ(jax.tree.map(lambda x: x[0], alone[0]), learner)
    jax.tree.map(lambda two, one: close(two, np.concatenate([one, one]), 2e-5), both, alone)


WHOLE_RUNS = {
    "dads": (jaxrl.DADS(hidden=(8,), warmup_steps=32, continuous_skills=True), jaxrl.make("PointGoal-v0", num_envs=8)),
    "maddpg": (jaxrl.MADDPG(**REPLAY), jaxrl.make("Spread-v0", num_envs=8, members=2, discrete=True)),
    "maml": (jaxrl.MAML(hidden=(8,), tasks=2, rollout_length=4), jaxrl.make("PointGoal-v0", num_envs=8)),
    "mappo": (jaxrl.MAPPO(**SGD, rollout_length=4, epochs=1), jaxrl.make("Spread-v0", num_envs=8, members=2)),
    "crossq": (jaxrl.CrossQ(hidden=(), critic_hidden=(8,), warmup_steps=32), jaxrl.make("Pendulum-v1", num_envs=8)),
    "hindsight": (jaxrl.DQN(**REPLAY, hindsight=replay.Hindsight()), jaxrl.make("BitFlip-v0", num_envs=8, bits=4)),
}
COVERED = {type(agent) for agent, _ in (AGENTS | VARIANTS | WHOLE_RUNS).values()}
ON_POLICY = SGD | {"rollout_length": 4, "epochs": 1}
WHOLE_RUNS |= {
    name: (entry.agent(REPLAY if entry.has_replay else ON_POLICY), jaxrl.make(entry.task, num_envs=8))
    for name, entry in ONLINE.items()
    if entry.devices and entry.kind not in COVERED
}


@pytest.mark.parametrize(("agent", "env"), WHOLE_RUNS.values(), ids=WHOLE_RUNS)
def test_skills_teams_and_tasks_keep_one_learner_on_all_devices(agent, env):
    result = jaxrl.train(agent, env, steps=256, devices=2, progress=False)
    assert result.state.steps == 256
    for path, leaf in jax.tree.leaves_with_path(result.state.learner):
        if "running_returns" not in jax.tree_util.keystr(path):
            np.testing.assert_array_equal(*(shard.data for shard in leaf.addressable_shards))


def test_normalisers_are_taken_over_all_devices():
    agent, env = AGENTS["sac"][0], drift()
    learner = ready(agent, env)
    rollout = played(agent, learner, env)[0].replace(valid=jnp.ones((12, 4), bool).at[3:, 0].set(False))

    def stats(rollout):
        own = learner.normalizers.replace(running_returns=jnp.zeros(rollout.valid.shape[1]))
        found = update_normalizers(agent, learner.replace(normalizers=own), rollout).normalizers
        return found.obs_stats, found.return_stats

    both = jax.shard_map(
        stats, mesh=MESH, in_specs=PartitionSpec(None, parallel.AXIS), out_specs=WHOLE, check_vma=False
    )
    jax.tree.map(close, jax.jit(both)(rollout), jax.jit(stats)(rollout))
    close(jax.jit(both)(rollout)[0].mean, np.asarray(rollout.obs)[rollout.valid].mean(0))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, obs, train):
        return nn.Dropout(0.2, deterministic=not train)(nn.Dense(8)(nn.BatchNorm(use_running_average=not train)(obs)))


OWN = {
    "soft-q": (SoftQ(network=Normed(), **{k: v for k, v in REPLAY.items() if k in SoftQ.__dataclass_fields__}), True),
    "curious-ppo": (CuriousPPO(**SGD, network=Normed(), rollout_length=8, epochs=1, minibatches=2), False),
}


def test_a_step_that_is_not_averaged_is_named():
    class Drifting(jaxrl.PPO):
        def learn(self, key, state, rollout, progress):
            return state.replace(learner=state.learner.replace(kl_scale=rollout.obs.mean())), {}

    with pytest.raises(jaxrl.TrainingError, match="kl_scale"):
        jaxrl.train(Drifting(hidden=(), rollout_length=8), drift(), steps=64, devices=2)


@pytest.mark.parametrize(("agent", "discrete"), (AGENTS | OWN).values(), ids=AGENTS | OWN)
def test_a_run_keeps_its_learners_equal_resumes_and_loads(agent, discrete, tmp_path):
    env, options = drift(discrete=discrete), {"steps": 640, "log_every": 160, "devices": 2}
    whole = jaxrl.train(agent, env, **options)
    normalizers = whole.state.learner.normalizers
    for leaf in jax.tree.leaves(whole.state.learner.replace(normalizers=normalizers.replace(running_returns=None))):
        np.testing.assert_array_equal(*(np.asarray(shard.data) for shard in leaf.addressable_shards))
    assert whole.steps == 640
    assert isinstance(agent, SoftQ) or normalizers.obs_stats.count == 640
    assert len(set(np.asarray(whole.state.collector.episodes.obs)[:, 0])) == 4

    jaxrl.train(agent, env, **options, out=tmp_path, checkpoint_every=320, callbacks=[stop_at(480)])
    shutil.rmtree(tmp_path / "checkpoints" / "480")
    resumed = jaxrl.train(agent, env, **options, out=tmp_path)
    for again in (resumed, jaxrl.load(tmp_path, env=env, agent=agent if agent.network else None)):
        assert_identical(*((each.state, each.history, each.policy) for each in (again, whole)))
    with pytest.raises(ValueError, match="devices is 2 there, but None here"):
        jaxrl.train(agent, env, steps=640, out=tmp_path)


@pytest.mark.parametrize("name", ["ppo", "dqn-gru", "sac"])
def test_only_gradients_and_small_statistics_cross_devices(name):
    agent, env = AGENTS[name][0], drift(discrete=AGENTS[name][1])
    agent = agent.replace(buffer_size=2**20) if hasattr(agent, "store") else agent.replace(rollout_length=1024)
    state = jax.eval_shape(lambda: data_parallel.start(KEY, agent, env, 1e3, 0, None, None, MESH))
    lowered = jax.jit(lambda state: data_parallel.advance(agent, env, state, 3, 3, MESH), donate_argnums=0).lower(state)
    program = lowered.compile().as_text()
    assert not re.search(r"all-gather|all-to-all|collective-permute", program)
    reduced = re.findall(r"= (.*) all-reduce(?:-start)?\(", program)
    (agreement,) = re.findall(r"f32\[3,(\d+)\]", " ".join(reduced))  # Three numbers for each of the learner's arrays.
    assert int(agreement) <= len(jax.tree.leaves(state.learner))
    reduced = [line.replace(f"f32[3,{agreement}]", "") for line in reduced]
    sizes = [
        np.prod([int(n) for n in shape.split(",") if n])
        for line in reduced
        for shape in re.findall(r"\[([\d,]*)\]", line)
    ]
    trained = (
        state.learner.networks if name == "ppo" else getattr(state.learner, "critics", None) or state.learner.critic
    )
    assert max(sizes) == sum(leaf.size for leaf in jax.tree.leaves(trained.params))
    assert name == "ppo" or large_copies(lowered, 2**19) == []


class Uneven(jaxrl.Record):
    """Episodes of 1 or 3 steps. A reward is NaN with the given chance."""

    chance: float = 0.0
    observation_space, action_space = Count.observation_space, Count.action_space

    def reset(self, key):
        return jax.random.choice(key, jnp.array([1, 3])), jnp.zeros(1)

    def step(self, key, left, action):
        reward = jnp.where(jax.random.uniform(key) < self.chance, jnp.nan, 2.0)
        return left - 1, Step(obs=jnp.zeros(1), reward=reward, terminated=left == 1)


DQN = jaxrl.DQN(hidden=(), batch_size=4, buffer_size=2000, warmup_steps=0)
shared = pytest.mark.xdist_group("uneven")


def stored(result):
    return [jax.tree.map(lambda x, i=i: np.asarray(x)[i], result.state.agent.replay).storage.rows for i in range(2)]


@shared
def test_episode_statistics_and_faults_count_every_device():
    result = jaxrl.train(DQN, from_jax(Uneven(), num_envs=2), steps=400, log_every=400, devices=2)
    ends = sum(rows.steps["terminated"].sum() for rows in stored(result))
    assert result.history["episodes"].tolist() == [ends]
    close(result.history["episode_length"], [(400 - result.state.collector.episodes.length.sum()) / ends])
    close(result.history["episode_return"], 2 * result.history["episode_length"])
    for seed in range(4):
        with pytest.raises(jaxrl.TrainingError, match="reward became NaN"):
            jaxrl.train(DQN, from_jax(Uneven(chance=0.05), num_envs=2), steps=400, devices=2, seed=seed)


def test_python_environments_and_prefill_are_shared_out_and_resume(tmp_path):
    episodes = [data.Episode(obs=[[7.0], [8.0]], actions=[0], rewards=[1.0])] * 4
    for callbacks in ([stop_at(12)], []):
        env = from_gymnasium(SyncVectorEnv([Counter] * 4))
        result = jaxrl.train(
            DQN, env, steps=36, log_every=12, devices=2, prefill=episodes, out=tmp_path, callbacks=callbacks
        )
    assert result.history["episodes"].tolist() == [4, 4, 4]
    for device in range(2):
        state = jax.tree.map(lambda x, i=device: np.asarray(x)[i], result.state.agent.replay)
        found = jax.jit(DQN.replace(n_step=1).make_buffer().sample, static_argnums=2)(KEY, state, 500).data
        assert set(zip(found.obs.ravel().tolist(), found.next_obs.ravel().tolist(), strict=True)) == {
            (7, 8),
            (0, 1),
            (1, 2),
        }


def test_a_run_on_the_second_device_leaves_the_first_alone():
    agent = jaxrl.PPO(hidden=(), rollout_length=4, epochs=1, minibatches=1)
    seen, env = set(), from_gymnasium(Counter, num_envs=2)
    watch = [
        lambda report: seen.update(jnp.zeros(()).devices(), *(x.devices() for x in jax.tree.leaves(report.policy)))
    ]
    jaxrl.train(agent, env, steps=16, devices=jax.devices()[1:], callbacks=watch)
    assert seen == {jax.devices()[1]}


@pytest.mark.parametrize(
    ("algorithm", "task", "steps", "least"),
    [("ppo", "CartPole-v1", 100_000, 475), ("sac", "Pendulum-v1", 16_000, -250)],
)
def test_it_learns_on_two_devices(algorithm, task, steps, least):
    config = presets.load(algorithm, task, overrides={"num_envs": 8 if algorithm == "ppo" else 2})
    result = jaxrl.train(config.agent, config.env, steps=steps, devices=jax.devices()[::-1])
    assert jaxrl.evaluate(result.policy, config.env).mean_return > least


@pytest.mark.parametrize(
    ("agent", "num_envs", "devices", "message"),
    [
        (DQN, 3, 2, "2 devices must divide num_envs, 3"),
        (DQN.replace(batch_size=5), 2, 2, "must divide batch_size, 5"),
        (DQN.replace(memory="gru", batch_size=48), 2, 2, "sequence_length, 3"),
        (jaxrl.PPO(rollout_length=3, minibatches=2), 2, 2, r"on each of the 2 devices, minibatches \(2\)"),
        (DQN, 3, 3, "JAX has 2.*jax_num_cpu_devices"),
        (DQN, 2, jax.devices()[:1] * 2, "different devices"),
        (DQN, 2, "2", "whole number"),
    ],
)
def test_what_does_not_divide_is_named(agent, num_envs, devices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.train(agent, from_jax(Uneven(), num_envs=num_envs), steps=10, devices=devices)


def test_info_is_pooled_over_the_devices_and_a_curriculum_reaches_them_all():
    options = {"steps": 96, "log_every": 48, "info_keys": ["cost"], "curriculum": lambda report: {"price": 2}}
    history = jaxrl.train(test_info.AGENT, from_jax(test_info.Coin(), num_envs=2), devices=2, **options).history
    close(history["info/cost"], [3, 6])
    close(history["success_rate"], history["episode_return"] / [1, 2])


def test_init_brings_the_replay_of_two_devices_to_two_more_lanes_and_freezes_on_both():
    agent = jaxrl.DQN(hidden=(4,), warmup_steps=8, buffer_size=200, batch_size=4)
    old = jaxrl.train(agent, from_jax(Count(), num_envs=2), steps=20, devices=2)
    init = jaxrl.Init(old, replay=True, freeze="critic/mlp")
    new = jaxrl.train(agent, from_jax(Count(), num_envs=4), steps=16, devices=2, init=init)
    before, after = (result.state.learner.critic.params for result in (old, new))
    assert_identical(after["mlp"], before["mlp"])
    assert differ(after["head"], before["head"])
    # Each old lane's ten steps fill a device's two lanes. A cut keeps its successor, and four new steps follow.
    rows = np.array(new.state.agent.replay.storage.rows.obs).reshape(4, -1)[:, :11]
    assert rows.tolist() == [[*range(first, first + 6), *range(5)] for first in (0, 5, 0, 5)]
