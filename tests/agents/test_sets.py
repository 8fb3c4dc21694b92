"""Tables of rows in no order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import jaxrl
from jaxrl.agents import update_normalizers
from tests.helpers import KEY, close

ROWS = 5
TABLE, FLAGS, CLOCK = Box(-9, 9, (ROWS, 2)), MultiBinary(ROWS), Box(0, 1, (1,))
CHOOSING = {"sets": ("jobs",), "choose_from": "jobs", "hidden": (8,)}
ORDER = np.array([3, 0, 4, 1, 2])


def spec_of(action=None, **parts):
    return jaxrl.Spec(observation_space=Dict(jobs=TABLE, clock=CLOCK, **parts), action_space=action or Discrete(ROWS))


def observed(mask_key):
    """One observation, and the same with its rows in another order and other numbers in its padding."""
    jobs, exists = np.random.default_rng(0).normal(size=(ROWS, 2)).astype("f"), np.int8([1, 1, 0, 1, 0])
    shuffled = np.where(exists[:, None], jobs, 7.0)[ORDER].astype("f")
    return [
        {"jobs": x, mask_key: flags, "clock": np.ones(1, "f")}
        for x, flags in ((jobs, exists), (shuffled, exists[ORDER]))
    ]


def outputs(agent, spec, mask_key):
    @jax.jit
    def both(observations):
        learner = agent.init_learner(KEY, spec)
        batch = jax.tree.map(lambda *x: jnp.stack(x), *observations)
        output = agent.policy(learner, explore=False).output(batch)
        values = agent.value(learner, batch) if hasattr(agent, "value") else jnp.zeros(2)
        return output.log_probs() if hasattr(output, "logits") else getattr(output, "loc", output), values

    return both(observed(mask_key))


@pytest.mark.parametrize(
    ("agent", "mask_key"),
    [
        (jaxrl.PPO(**CHOOSING, shared_network=True), "action_mask"),
        (jaxrl.BC(**CHOOSING), "jobs_mask"),
        (jaxrl.DQN(**CHOOSING, dueling=True), "action_mask"),
        (jaxrl.C51(**CHOOSING, atoms=3, dueling=True), "action_mask"),
        (jaxrl.SAC(**CHOOSING), "action_mask"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_rows_score_moves_with_it_and_padding_is_never_chosen(agent, mask_key):
    (plain, shuffled), values = outputs(agent, spec_of(**{mask_key: FLAGS}), mask_key)
    close(np.exp(shuffled), np.exp(plain)[ORDER])
    close(values[0], values[1])
    assert (np.exp(plain) > 0).tolist() == [True, True, False, True, False]
    assert len(set(np.exp(plain).tolist())) == 4


@pytest.mark.parametrize("kind", [jaxrl.PPO, jaxrl.TD3])
def test_other_actions_depend_on_neither_order_nor_padding(kind):
    spec = spec_of(CLOCK, jobs_mask=FLAGS)
    for each in outputs(kind(sets="jobs", hidden=(8,)), spec, "jobs_mask"):
        close(each[0], each[1], 1e-6)
    assert np.ptp(outputs(kind(hidden=(8,)), spec, "jobs_mask")[1]) > 1e-3


def test_the_rows_that_exist_share_their_moments():
    spec, rng = spec_of(jobs_mask=Box(0, 1, (ROWS,))).resized(3), np.random.default_rng(0)
    agent = jaxrl.PPO(**CHOOSING, normalize_observations=True)
    jobs = rng.normal([50, -3], [10, 0.1], (2, 4, 3, ROWS, 2)).astype("f")
    exists = rng.permuted(np.broadcast_to([1.0, 1, 1, 0, 0], jobs.shape[:-1]), axis=-1).astype("f")
    learner = jax.jit(lambda: agent.init_learner(KEY, spec))()
    for table, flags in zip(jobs, exists, strict=True):
        obs = {"jobs": np.where(flags[..., None], table, 1e6), "jobs_mask": flags, "clock": np.ones((4, 3, 1), "f")}
        zeros = np.zeros((4, 3), bool)
        rollout = jaxrl.Rollout(
            obs=obs,
            next_obs=obs,
            actions=zeros * 0,
            rewards=zeros * 0.0,
            terminated=zeros,
            truncated=zeros,
            first=zeros,
        )
        learner = update_normalizers(agent, learner, rollout)
    stats, rows = learner.normalizers.obs_stats, jobs[exists > 0]
    close(stats.mean["jobs"], np.tile(rows.mean(0), (ROWS, 1)), 1e-4)
    close(stats.variance["jobs"], np.tile(rows.var(0), (ROWS, 1)), 1e-3)
    assert stats.mean["jobs_mask"] is None


class Largest(jaxrl.Record):
    """Pays 1 for choosing the largest of 16 numbers."""

    observation_space, action_space = Dict(bids=Box(0, 1, (16, 1))), Discrete(16)

    def reset(self, key):
        bids = jax.random.uniform(key, (16, 1))
        return bids, {"bids": bids}

    def step(self, key, bids, action):
        return bids, jaxrl.envs.Step(obs={"bids": bids}, reward=1.0 * (action == bids.argmax()), terminated=True)


def test_choosing_a_row_is_learned_long_before_a_flat_network_does_and_is_saved(tmp_path):
    env, agent = jaxrl.envs.from_jax(Largest(), num_envs=8), jaxrl.PPO(hidden=(8,), rollout_length=32)
    flat = jaxrl.train(agent, env, steps=2048).policy
    jaxrl.train(agent.replace(sets="bids", choose_from="bids"), env, steps=2048, out=tmp_path)
    assert jaxrl.evaluate(flat, env).mean_return < 0.3
    assert jaxrl.evaluate(jaxrl.load_policy(tmp_path), env).mean_return > 0.9


@pytest.mark.parametrize(
    ("settings", "spec", "message"),
    [
        ({"sets": "job"}, spec_of(), "unknown set 'job'"),
        ({"sets": "jobs"}, jaxrl.make("CartPole-v1").spec, "put it in a Dict"),
        ({"sets": "kind"}, spec_of(kind=Discrete(2)), "must be a Box"),
        ({"sets": "jobs"}, spec_of(jobs_mask=MultiBinary(2)), "a flag for each of the 5 rows"),
        ({"choose_from": "jobs"}, spec_of(), "sets must name it too"),
        (CHOOSING, spec_of(Discrete(3)), r"needs the action space Discrete\(5\)"),
        (CHOOSING, spec_of(jobs_mask=FLAGS), r"needs the rows' flags as obs\['action_mask'\]"),
        (CHOOSING | {"memory": "gru"}, spec_of(), "rules out memory"),
        ({"sets": "jobs", "network": jaxrl.networks.MLP()}, spec_of(), "choose one"),
    ],
)
def test_what_does_not_fit_is_named(settings, spec, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: jaxrl.DQN(**settings).init_learner(KEY, spec))


def test_flags_give_both_settings():
    agent = jaxrl.presets.load("ppo", "CartPole-v1", overrides={"sets": "a,b", "choose_from": "b"}).agent
    assert (agent.sets, agent.choose_from) == (("a", "b"), "b")
