"""The adapter, on PettingZoo's own tasks and on MPE2's."""

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Discrete
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

import jaxrl
from jaxrl.envs import from_pettingzoo
from jaxrl.envs.host.env import opened

SMALL = jaxrl.MADDPG(hidden=(32,), batch_size=64, warmup_steps=200, buffer_size=4000)


@pytest.mark.parametrize("processes", [0, 2])
def test_steps_are_those_of_the_environment_itself(processes):
    def factory():
        return simple_spread_v4.parallel_env(max_cycles=3, local_ratio=0.5)

    direct, rng = factory(), np.random.default_rng(0)
    with opened(from_pettingzoo(factory, num_envs=2, processes=processes), size=2, seed=0) as ours:
        ours.reset([7, 8])
        direct.reset(seed=8)
        for time in range(3):
            actions = {name: rng.integers(5, size=2) for name in direct.agents}
            outcome = ours.step(actions)
            obs, rewards, *_ = direct.step({name: each[1] for name, each in actions.items()})
            for name in actions:
                np.testing.assert_array_equal(ours.tree(outcome.next_obs)[name][1], obs[name])
                np.testing.assert_allclose(outcome.member_rewards[name][1], rewards[name], rtol=1e-6)
            np.testing.assert_allclose(outcome.rewards[1], sum(rewards.values()), rtol=1e-6)
            assert (outcome.terminated[1], outcome.truncated[1]) == (False, time == 2)


@pytest.mark.parametrize("continuous", [False, True])
def test_members_with_different_spaces_train_and_play_in_the_real_environment(continuous):
    def factory():
        return simple_speaker_listener_v4.parallel_env(continuous_actions=continuous)

    result = jaxrl.train(SMALL, from_pettingzoo(factory, num_envs=2), steps=300, progress=False)
    direct = factory()
    actions = result.policy(direct.reset(seed=0)[0])
    assert all(direct.action_space(name).contains(actions[name]) for name in direct.agents)
    assert result.history["episode_length"][-1] == 25


def test_a_task_from_the_registry_is_learned_and_saved(tmp_path):
    """Against a partner that is held to rock, the best of rock, paper and scissors is paper."""

    class AgainstRock(BaseParallelWrapper):
        def step(self, actions):
            return super().step(actions | {"player_1": 0})

    env = from_pettingzoo(lambda: AgainstRock(pettingzoo.make("parallel", "classic/rps-v2")), num_envs=2)
    policy = jaxrl.train(SMALL, env, steps=2000, progress=False).policy
    assert policy.members["player_0"](np.array([0, 3])).tolist() == [1, 1]

    env = jaxrl.make("classic/rps-v2", backend="pettingzoo", num_envs=2, max_cycles=5)
    jaxrl.train(SMALL, env, steps=220, out=tmp_path, progress=False)
    loaded = jaxrl.load(tmp_path)
    assert len(jaxrl.make("mpe2:mpe/simple_spread-v4", backend="pettingzoo", N=2).action_space) == 2
    assert jaxrl.evaluate(loaded.policy, loaded.env, episodes=2).lengths.tolist() == [5, 5]


def test_an_agent_that_leaves_in_mid_episode_is_refused():
    class Leaving(BaseParallelWrapper):
        def step(self, actions):
            obs, rewards, terminated, truncated, info = super().step(actions)
            return obs, rewards, terminated | {"agent_1": True}, truncated, info

    with pytest.raises(ValueError, match="agent_1 was terminated before the rest of its team"):
        jaxrl.data.record(None, from_pettingzoo(lambda: Leaving(simple_spread_v4.parallel_env())), episodes=1)


@pytest.mark.parametrize(("flag", "status"), [(2, 1), (3, 2)], ids=["terminated", "truncated"])
def test_a_member_that_leaves_keeps_its_own_ending_while_the_team_goes_on(flag, status):
    class Leaving(BaseParallelWrapper):
        def step(self, actions):
            assert ("agent_1" in actions) == (self.unwrapped.steps == 0)
            outcome = super().step({"agent_1": 0} | actions)
            if "agent_1" in actions:
                outcome[flag]["agent_1"] = True
                return outcome
            return tuple({name: values[name] for name in actions} for values in outcome)

    env = from_pettingzoo(lambda: Leaving(simple_spread_v4.parallel_env(max_cycles=3)), members_leave=True)
    (episode,) = jaxrl.data.record(None, env, episodes=1)
    assert episode.obs["agent_1"]["member_status"].tolist() == [0, status, status, status]
    assert episode.obs["agent_0"]["member_status"].tolist() == [0, 0, 0, 2]
    assert episode.truncated.tolist() == [False, False, True]


def test_mappo_trains_on_walkers_that_fall():
    def factory():
        return pettingzoo.make("parallel", "sisl/multiwalker-v10", terminate_on_fall=False, max_cycles=150)

    env, agent = from_pettingzoo(factory, num_envs=2, members_leave=True), jaxrl.MAPPO(hidden=(8,), epochs=1)
    episodes = jaxrl.data.record(jaxrl.train(agent, env, steps=512).policy, env, episodes=3)
    assert any(own["member_status"][:-1].any() for episode in episodes for own in episode.obs.values())


@pytest.mark.parametrize(
    ("source", "message"),
    [(simple_spread_v4.env, "pass parallel_env"), (simple_spread_v4.parallel_env(), "a function")],
)
def test_what_is_not_a_factory_of_parallel_environments_is_refused(source, message):
    with pytest.raises(TypeError, match=message):
        from_pettingzoo(source)


def test_a_parallel_environment_is_found_by_name_and_its_agents_info_is_kept(tmp_path):
    (tmp_path / "paid.py").write_text("""
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

class Paid(BaseParallelWrapper):
    def __init__(self, steps):
        super().__init__(simple_spread_v4.parallel_env(max_cycles=steps))

    def step(self, actions):
        *outcome, _ = super().step(actions)
        return *outcome, {name: {"cost": place} for place, name in enumerate(actions)}
""")
    env = jaxrl.make(f"{tmp_path}/paid.py:Paid", steps=2)
    (episode,) = jaxrl.data.record(None, env, episodes=1, info_keys=["agent_2.cost"])
    assert episode.info["agent_2.cost"].tolist() == [2, 2]


class Relay(pettingzoo.ParallelEnv):
    """Six steps, each worth 1 to those who take it. `change` edits a step's five dicts."""

    metadata, possible_agents = {"name": "relay"}, ("west", "east")

    def __init__(self, change=lambda env, outcome: None, info=lambda time: {}):
        self.change, self.info = change, info

    def observation_space(self, agent):
        return Discrete(7)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, self.info(0))

    def step(self, actions):
        assert list(actions) == [name for name in self.possible_agents if name in actions]
        self.time += 1
        outcome = [dict.fromkeys(self.agents, x) for x in (self.time, 1, False, self.time == 6, self.info(self.time))]
        self.change(self, outcome)
        return outcome


def in_turn(time):
    return {"action_mask": np.eye(3, dtype=np.int8)[time % 3]} if time < 6 else {}


@pytest.mark.parametrize("members_leave", [False, True])
def test_masks_in_info_are_obeyed(members_leave):
    env = from_pettingzoo(lambda: Relay(info=in_turn), members_leave=members_leave)
    (episode,) = jaxrl.data.record(None, env, episodes=1)
    assert [each.tolist() for each in episode.actions.values()] == [[0, 1, 2, 0, 1, 2]] * 2
    assert episode.obs["west"]["obs"].tolist() == list(range(7))


@pytest.mark.parametrize(("without", "advice"), [(0, "every reset"), (2, "every step")])
def test_a_mask_that_comes_and_goes_is_refused(without, advice):
    env = from_pettingzoo(lambda: Relay(info=lambda time: {} if time == without else in_turn(time)))
    with pytest.raises(ValueError, match=advice):
        jaxrl.data.record(None, env, episodes=1)


@pytest.mark.parametrize("back_at", [2, 4], ids=["at once", "later"])
def test_an_agent_that_comes_back_is_refused(back_at):
    def respawn(env, outcome):
        outcome[2]["east"] = env.time == 2
        env.agents = ["west"] if 2 <= env.time < back_at else ["west", "east"]

    with pytest.raises(ValueError, match="east is back after it had left"):
        jaxrl.data.record(None, from_pettingzoo(lambda: Relay(respawn), members_leave=True), episodes=1)


def test_an_agent_that_was_never_announced_is_refused():
    with pytest.raises(ValueError, match="north is not among the possible_agents"):
        jaxrl.data.record(None, from_pettingzoo(lambda: Relay(lambda env, _: env.agents.append("north"))), episodes=1)


def test_what_an_agent_is_paid_after_it_has_left_counts_toward_the_return():
    def stay_listed(env, outcome):
        outcome[2]["east"] = env.time >= 2

    env = from_pettingzoo(lambda: Relay(stay_listed), members_leave=True)
    assert jaxrl.data.record(None, env, episodes=1).returns.tolist() == [12]
