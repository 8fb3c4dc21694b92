"""Hindsight relabels with what the environment would really have paid, or the run stops."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import jaxrl
from jaxrl.envs import Step, from_gymnasium, from_jax, wrappers
from jaxrl.replay import Hindsight
from tests.contract import Recorder
from tests.helpers import close

pytestmark = pytest.mark.xdist_group("goals")
SPACE = Dict(achieved_goal=Box(0, 9, (1,)), desired_goal=Box(0, 9, (1,)))


class Relabeller(Recorder):
    """Reports the reward that replay gives each action at a distance of 0 and 1 from the goal, and a discount."""

    hindsight: Hindsight = Hindsight(share=1.0)
    rollout_length, buffer_size = 40, 200

    def learn(self, key, state, rollout, progress):
        state = self.store(state, rollout)
        batch = self.sample_batch(key, state)
        gap = (batch.next_obs["desired_goal"] - batch.next_obs["achieved_goal"])[:, 0]
        cases = {f"{a}{d}": (batch.actions == a) & (gap == d) for a in (0, 1) for d in (0, 1)}
        metrics = {name: batch.rewards.mean(where=flags) for name, flags in cases.items()}
        return state, metrics | {"discount": batch.discounts.mean(where=gap == 0)}


def replayed(env, steps=40, agent=None, **options):
    history = jaxrl.train(agent or Relabeller(), env, steps=steps, log_every=40, **options).history
    return [history[name][-1] for name in ("00", "01", "10", "11", "discount")]


class Walk(gymnasium.Env):
    """It passes its goal at the third of five steps. The second action costs a toll of 10."""

    observation_space, action_space = SPACE, Discrete(2)
    tolerance, ends_at = 0.5, None

    def reset(self, *, seed=None, options=None):
        self.place, self.goal, self.info = 0, np.array([3.0]), {}
        return self.observe(), self.info

    def step(self, action):
        self.place += 1
        self.info |= {"tolls": np.array([10.0 * action]), "is_success": self.place == 3, "gap": abs(self.place - 3)}
        return self.observe(), self.pay(), self.place == self.ends_at, self.place == 5, self.info

    def observe(self):
        return {"achieved_goal": np.array([self.place], float), "desired_goal": self.goal}

    def pay(self):
        return self.compute_reward(*self.observe().values(), self.info)

    def compute_reward(self, achieved, desired, info):
        assert self.goal.shape == achieved.shape == (1,)  # It has no goal before a reset.
        return float(abs(achieved - desired)[0] < self.tolerance)


def walk(**members):
    return type("Changed", (Walk,), members)


def tolled(self, achieved, desired, info):
    return Walk.compute_reward(self, achieved, desired, info) - info.copy()["tolls"][0]


class Batched(Walk):
    def pay(self):
        return self.compute_reward(*(goal[None] for goal in self.observe().values()), [self.info])[0]

    def compute_reward(self, achieved, desired, infos):
        return (np.linalg.norm(achieved - desired, axis=1) < 0.5) - np.array([info["tolls"][0] for info in infos])

    def compute_terminated(self, achieved, desired, infos):
        raise NotImplementedError


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_gymnasium(Batched),
        lambda: from_gymnasium(VectorWrapper(SyncVectorEnv([walk(compute_reward=tolled)], autoreset_mode="SameStep"))),
    ],
    ids=["batches only", "vector"],
)
def test_a_cost_in_info_stays_with_its_step(make):
    close(replayed(make()), [1, 0, -9, -10, 0.5])


@pytest.mark.parametrize("processes", [0, 1])
def test_rewards_follow_a_curriculum(processes):
    env = from_gymnasium(Walk, processes=processes)
    close(replayed(env, 80, curriculum=lambda report: {"tolerance": 1.5}), [1, 1, 1, 1, 0.5])


def test_a_goal_that_ends_the_episode_ends_the_relabelled_one():
    ending = walk(ends_at=3, compute_terminated=lambda self, achieved, desired, info: achieved[0] == desired[0])
    close(replayed(from_gymnasium(ending)), [1, 0, 1, 0, 0])


def test_an_ending_away_from_the_goal_and_a_goal_rounded_across_the_threshold_are_accepted():
    """3.5 + 1e-9 is beyond the tolerance from 3, but not as a float32."""

    class Edge(Walk):
        tolerance, ends_at = 0.5 + 1e-10, 5

        def reset(self, **options):
            super().reset()
            self.goal = np.array([3.5 + 1e-9])
            return self.observe(), {}

    close(replayed(from_gymnasium(Edge))[:4], [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: gymnasium.wrappers.TransformReward(Walk(), lambda reward: 2 * reward), "paid 2, and .* gives 1"),
        (walk(ends_at=3), "Give the environment compute_terminated"),
        (walk(compute_terminated=lambda self, *_: True), "really went on"),
        (walk(compute_reward=lambda self, a, d, info: info["tolls"][0] * (a[0] == d[0])), "what a goal is worth"),
        (walk(compute_reward=lambda self, a, d, info: float(info["is_success"])), "except is_success"),
        (walk(compute_reward=lambda self, a, d, info: -info["gap"]), "does not depend on desired_goal"),
    ],
)
def test_a_task_that_would_be_relabelled_wrongly_is_refused(factory, message):
    with pytest.raises(ValueError, match=message):
        replayed(from_gymnasium(factory), steps=200)


def test_a_cost_in_info_rules_out_a_curriculum():
    with pytest.raises(ValueError, match="a curriculum may change the rest"):
        replayed(from_gymnasium(walk(compute_reward=tolled)), curriculum={"tolerance": 1.5})
    with pytest.raises(ValueError, match="a curriculum may change the rest"):
        replayed(from_jax(JaxWalk()), curriculum={"tolerance": 1.5})


def test_an_error_in_relabelling_arrives_as_itself_and_nothing_is_saved(tmp_path):
    def only_real_goals(self, achieved, desired, info):
        return {3.0: 0.0}[desired[0]]

    with pytest.raises(KeyError, match="called the environment's compute_reward"):
        replayed(from_gymnasium(walk(compute_reward=only_real_goals)), out=tmp_path)
    assert not list(tmp_path.glob("checkpoints/*"))


class JaxWalk(jaxrl.Record):
    tolerance: float = 0.5
    ends_at: int = 9
    bonus: float = 0.0
    toll_at_goal: float = 0.0

    observation_space, action_space = SPACE, Discrete(2)

    def reset(self, key):
        return 0, {"achieved_goal": jnp.zeros(1), "desired_goal": jnp.array([3.0])}

    def step(self, key, place, action):
        goals, info = (jnp.float32(place + 1)[None], jnp.array([3.0])), {"toll": 10.0 * action}
        obs, reward = dict(zip(SPACE, goals, strict=True)), self.compute_reward(*goals, info) + self.bonus
        flags = {"terminated": place + 1 == self.ends_at, "truncated": place == 4}
        return place + 1, Step(obs=obs, reward=reward, info=info, **flags)

    def compute_reward(self, achieved, desired, info):
        reached = jnp.abs(achieved - desired) < self.tolerance
        return reached - info["toll"] * (1 + self.toll_at_goal * reached)


def in_jax(**fields):
    return wrappers.time_feature(from_jax(JaxWalk(**fields), max_episode_steps=5))


def test_a_wrapped_jax_tasks_cost_in_info_stays_with_its_step():
    close(replayed(in_jax()), [1, 0, -9, -10, 0.5])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bonus": 1.0}, "at step 1, compute_reward.* did not give the reward"),
        ({"ends_at": 3}, "at step 3, .*Give the environment compute_terminated"),
        ({"toll_at_goal": 1.0}, "what a goal is worth"),
    ],
)
def test_a_jax_task_that_would_be_relabelled_wrongly_is_stopped(fields, message):
    with pytest.raises(jaxrl.TrainingError, match=message):
        replayed(in_jax(**fields))


def test_functions_that_are_given_to_hindsight_are_checked_too():
    agent = Relabeller(hindsight=Hindsight(reward=lambda achieved, desired: jnp.abs(achieved - desired) < 1.5))
    with pytest.raises(jaxrl.TrainingError, match=r"at step 2, .*Hindsight's reward"):
        replayed(from_gymnasium(Walk), agent=agent)
