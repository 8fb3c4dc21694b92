"""Rewards by member, from the environment through replay to MADDPG."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from scipy import special

import jaxrl
from jaxrl import replay
from jaxrl.distributions import Categorical
from jaxrl.envs import Step, from_gymnasium, from_jax, wrappers
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.agents.cases import rollout_of
from tests.helpers import KEY, close

AGENT = jaxrl.MADDPG(hidden=(32,), gamma=0.5, batch_size=64, buffer_size=4096, warmup_steps=512, tau=0.1)
AGENT = AGENT.replace(learning_rate=jaxrl.schedules.Linear(start=1e-2, end=0.0), actor_learning_rate=3e-3)
SIGNS = np.array([1.0, -1.0], "f")


class Rivals(jaxrl.Record):
    """Episodes are cut short after one step, and the sign flips.

    "mover" sees the sign, and earns 1 for leaning its way. "picker" sees the sign as a category. It earns 1 for the
    action that matches it, less twice the mover's reward: so the sum would teach the mover the opposite. Its third
    action would earn 10, but is masked.
    """

    observation_space = Dict(mover=Box(-1.0, 1.0, (1,)), picker=Dict(sign=Discrete(2), action_mask=MultiBinary(3)))
    action_space = Dict(picker=Discrete(3, start=5), mover=Box(0.0, 4.0, (1,)))

    def reset(self, key):
        sign = jax.random.rademacher(key, (), jnp.float32)
        return sign, observed(sign)

    def step(self, key, sign, action):
        return -sign, Step(obs=observed(-sign), reward=rewards(sign, action), truncated=True)


def observed(sign):
    mask = np.broadcast_to(np.array([1, 1, 0], np.int8), (*np.shape(sign), 3))
    return {"picker": {"sign": (sign > 0) * 1, "action_mask": mask}, "mover": sign[..., None]}


def rewards(sign, action):
    lean = sign * (action["mover"][0] - 2) / 2
    return {"picker": (action["picker"] - 5 == (sign > 0)) + 10 * (action["picker"] == 7) - 2 * lean, "mover": lean}


class PythonRivals(gymnasium.Env):
    observation_space, action_space = Rivals.observation_space, Rivals.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice(SIGNS)
        return observed(self.sign), {}

    def step(self, action):
        assert action["picker"] != 7
        return observed(-self.sign), rewards(self.sign, action), False, True, {}


@pytest.mark.parametrize(
    "make",
    [lambda: from_jax(Rivals(), num_envs=8), lambda: from_gymnasium(PythonRivals, num_envs=8)],
    ids=["jax", "python"],
)
def test_members_with_different_spaces_each_learn_their_own_reward(make):
    result = jaxrl.train(AGENT, make(), steps=8192, progress=False)
    chosen = result.policy(observed(SIGNS))
    assert chosen["picker"].tolist() == [6, 5]
    close(chosen["mover"], np.array([[4.0], [0.0]]), 0.05)
    assert result.policy.members["picker"](observed(SIGNS[0])["picker"]) == 6
    # Each step earns 1 and -1, and the time limit is bootstrapped from.
    values = AGENT.value(result.state.learner, observed(SIGNS))
    close(np.array([values["mover"], values["picker"]]), np.array([[2.0, 2.0], [-2.0, -2.0]]), 0.06)
    assert abs(jaxrl.evaluate(result.policy, result.env, episodes=8).mean_return) < 0.05


class Tally(jaxrl.Record):
    """At step t from 1, "a" earns t and "b" 10 t."""

    keys: tuple = jaxrl.static(default=("b", "a"))
    observation_space = Dict(a=Discrete(1), b=Discrete(1))
    action_space = Dict(a=Discrete(2), b=Discrete(2))

    def reset(self, key):
        return 0, {"a": 0, "b": 0}

    def step(self, key, time, action):
        return time + 1, Step(
            obs={"a": 0, "b": 0}, reward=dict(zip(self.keys, (10 * time + 10, time + 1), strict=False))
        )


def test_wrappers_and_n_step_replay_keep_the_members_apart():
    env = wrappers.transform_reward(wrappers.action_repeat(from_jax(Tally(), max_episode_steps=6), 2), jnp.negative)
    rollout = rollout_of(RandomPolicy(spec=env.spec), env)
    close(rollout.member_rewards["a"][:, 0], np.array([-3, -7, -11, -3]))
    close(rollout.rewards[:, 0], np.array([-33, -77, -121, -33]))
    assert jaxrl.data.record(None, env, episodes=1)[0].rewards.tolist() == [-33, -77, -121]

    zeros = {"a": jnp.int32(0), "b": jnp.int32(0)}
    examples = {"obs": zeros, "action": zeros, "member_rewards": {"a": 0.0, "b": 0.0}}
    buffer = replay.TransitionBuffer(capacity=16, n_step=2, gamma=0.5)
    drawn = buffer.sample(KEY, buffer.add(buffer.init(**examples), rollout), 64).data.member_rewards
    assert set(drawn["a"].tolist()) == {-6.5, -12.5, -11, -3}
    close(drawn["b"], 10 * drawn["a"])
    buffer = replay.EpisodeBuffer(capacity=32, max_length=4)
    drawn = buffer.sample(KEY, buffer.add(buffer.init(**examples), rollout), 1).data.member_rewards
    assert drawn["b"][:, 0].tolist() == [-30, -70, -110, 0]


class Fenced(jaxrl.Record):
    """Each step, "a" is allowed only the action that `allowed` marks. Its mask is of floats."""

    allowed: tuple = (0.0, 1.0, 0.0)
    observation_space = Dict(a=Dict(place=Box(0.0, 1.0, (1,)), action_mask=Box(0.0, 1.0, (3,))), b=Box(0.0, 1.0, (1,)))
    action_space = Dict(a=Discrete(3), b=Discrete(3))

    def reset(self, key):
        return 0, {"a": {"place": jnp.zeros(1), "action_mask": jnp.array(self.allowed)}, "b": jnp.zeros(1)}

    def step(self, key, state, action):
        return state, Step(obs=self.reset(key)[1], reward={"a": 0.0, "b": 0.0})


@pytest.mark.parametrize("kind", [jaxrl.MADDPG, jaxrl.PPO])
def test_a_members_mask_holds_through_wrappers_and_normalisers(kind):
    agent = kind(hidden=(4,), normalize_observations=True)
    env = wrappers.frame_stack(wrappers.time_feature(from_jax(Fenced(), num_envs=16, max_episode_steps=4)), 2)
    random = rollout_of(RandomPolicy(spec=env.spec), env)
    close(random.obs["b"][:, 0, -1, -1], np.array([1, 0.75, 0.5, 0.25]))
    learner = jax.jit(lambda: jaxrl.agents.update_normalizers(agent, agent.init_learner(KEY, env.spec), random))()
    for rollout in (random, rollout_of(agent.policy(learner, explore=True), env)):
        assert {name: np.unique(each).tolist() for name, each in rollout.actions.items()} == {"a": [1], "b": [0, 1, 2]}


def test_a_member_with_no_action_left_or_with_its_mask_withheld_is_an_error():
    env = from_jax(Fenced(allowed=(0.0, 0.0, 0.0)), max_episode_steps=2)
    with pytest.raises(ValueError, match="action_mask allowed no action"):
        jaxrl.evaluate(RandomPolicy(spec=env.spec), env, episodes=1)
    for key in ("a", "a.action_mask"):
        with pytest.raises(ValueError, match="any action_mask"):
            jaxrl.PPO(critic_only=key).init_learner(KEY, env.spec)


def test_a_gumbel_softmax_draw_is_one_hot_with_the_right_shares_and_the_soft_gradient():
    logits, mask = jnp.log(jnp.array([1.0, 3.0, 50.0])), jnp.array([True, True, False])
    many = Categorical(logits=jnp.tile(logits, (4000, 1)), mask=jnp.tile(mask, (4000, 1))).gumbel_softmax(KEY)
    assert set(np.unique(many)) == {0, 1}
    close(many.mean(0), np.array([0.25, 0.75, 0]), 0.02)
    soft = special.softmax((logits + jax.random.gumbel(KEY, (3,))) / 2)
    slopes = jax.jacobian(lambda x: Categorical(logits=x).gumbel_softmax(KEY, temperature=2.0))(logits)
    close(slopes, (np.diag(soft) - np.outer(soft, soft)) / 2)


class Shared(Tally):
    def step(self, key, time, action):
        return time, Step(obs={"a": 0, "b": 0}, reward=1.0)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: from_jax(Tally(keys=("a", "c"))), r"reward has the keys \['a', 'c'\]"),
        (lambda: from_jax(Shared()), "needs a reward for each member"),
        (lambda: jaxrl.make("CartPole-v1"), "MADDPG cannot act in Discrete"),
        (
            lambda: wrappers.transform_observation(jaxrl.make("Spread-v0"), lambda obs: obs["agent_0"]),
            "a team observes a Dict with the keys of its actions",
        ),
    ],
)
def test_what_is_not_a_team_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.train(AGENT, env(), steps=600)
