"""Every agent trains with all that abilities.py gives it, and refuses the rest with a reason."""

import dataclasses
import functools

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxrl
from jaxrl.agents import BUILT_IN
from jaxrl.storage import array_names
from tests.agents import abilities
from tests.agents.abilities import ACTIONS, AXES
from tests.agents.own_agents import SoftQ
from tests.helpers import KEY, RELEASED_ALGORITHMS, assert_identical, differ, stop_at
from tests.saving.small_run import RELEASED

KINDS = {kind.__name__: kind for kind in (*BUILT_IN, SoftQ)}
ABILITIES = abilities.ABILITIES | {"SoftQ": abilities.ABILITIES["DQN"]}
TINY = {"hidden": (), "rollout_length": 4, "epochs": 1, "minibatches": 1, "tasks": 1, "memory_size": 2}
TINY |= {"warmup_steps": 0, "buffer_size": 64, "batch_size": 4, "sequence_length": 2, "burn_in": 1, "components": 1}
TINY |= {"critic_hidden": (), "updates": 1, "policy_delay": 2, "critics": 2, "n_step": 1, "quantiles": 3, "atoms": 3}
SAMPLERS = {"uniform": jaxrl.replay.Uniform(), "prioritised": jaxrl.replay.Prioritized()}


class Drift(jaxrl.Record):
    """A point that any kind of action moves."""

    actions: str = jaxrl.static()
    speed: float = 0.1

    @property
    def action_space(self):
        return ACTIONS[self.actions]

    @property
    def observation_space(self):
        return Dict(each) if isinstance(each := self.shared(Box(-np.inf, np.inf, (1,))), dict) else each

    def shared(self, value):
        return dict.fromkeys(self.action_space, value) if self.actions == "a team's" else value

    def sample_task(self, key):
        return self.replace(speed=jax.random.uniform(key))

    def reset(self, key):
        return jnp.ones(1), self.shared(jnp.ones(1))

    def step(self, key, place, action):
        place += self.speed * sum(leaf.sum() for leaf in jax.tree.leaves(action))
        return place, jaxrl.envs.Step(obs=self.shared(place), reward=self.shared(place[0]), info={"cost": place[0]})


class Tug(Drift):
    """As a game, in which the player to move is whose side the point is on."""

    observation_space = Dict(obs=Box(-np.inf, np.inf, (1,)), player_to_move=Discrete(2))

    def shared(self, value):
        return {"obs": value, "player_to_move": (value[0] > 1.5).astype(np.int32)} if value.ndim else (value, -value)


class PythonDrift(gymnasium.Env):
    def __init__(self, task):
        self.task, self.observation_space, self.action_space = task, task.observation_space, task.action_space

    def reset(self, *, seed=None, options=None):
        self.place = np.ones(1)
        return self.task.shared(self.place), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place = self.place + 0.1 * sum(np.sum(leaf) for leaf in jax.tree.leaves(action))
        return self.task.shared(self.place), self.task.shared(self.place[0]), False, False, {"cost": self.place[0]}


def trained(name, *, actions, source, memory=None, sampler=None, **options):
    kind = KINDS[name]
    task = (Tug if hasattr(kind, "uses_search") else Drift)(actions=actions)
    settings = {name: TINY[name] for name in TINY.keys() & {f.name for f in dataclasses.fields(kind) if f.init}}
    settings |= abilities.AGENTS[name.lower()].settings if kind in BUILT_IN else {}
    task.action_space.seed(0)
    action = task.action_space.sample()
    settings |= {"PPOLagrangian": {"cost_key": "cost"}, "DAgger": {"expert": lambda obs: action}}.get(name, {})
    settings |= ({"memory": memory.lower()} if memory else {}) | ({"sampler": SAMPLERS[sampler]} if sampler else {})
    agent, sizes = kind(**settings), {"num_envs": 2, "max_episode_steps": 3}
    in_python = jaxrl.envs.from_gymnasium(lambda: PythonDrift(task), **sizes)
    if source == "recorded data":
        task.action_space.seed(0)
        episodes = jaxrl.data.record(lambda obs: task.action_space.sample(), in_python, episodes=4)
        return jaxrl.train_offline(agent, episodes, steps=4, log_every=2, validation=None, **options), in_python
    env = jaxrl.envs.from_jax(task, **sizes) if source == "JAX" else in_python
    return jaxrl.train(agent, env, steps=32, log_every=16, **options), in_python


def able(name, axis):
    return [value for value in AXES[axis] if value in ABILITIES[name]]


def combinations(name):
    """As few as take in each of the agent's abilities. Each axis goes round, from a start that differs by agent."""
    values = {axis: [None] * (axis == "memory") + able(name, axis) or [None] for axis in AXES}
    values["memory"] = values["memory"] + [None] * (len(values["actions"]) - 3)  # It takes longer to compile.
    start = list(ABILITIES).index(name)
    for turn in range(max(map(len, values.values()))):
        yield {axis: each[(turn + start * (axis == "memory")) % len(each)] for axis, each in values.items()}


def test_every_agent_is_listed():
    assert set(ABILITIES) == set(KINDS)


@pytest.mark.parametrize(
    ("name", "choice"),
    [(name, choice) for name in ABILITIES for choice in combinations(name)],
    ids=lambda value: value if isinstance(value, str) else ", ".join(filter(None, value.values())),
)
def test_it_trains_and_then_acts_within_the_space(name, choice):
    reports = []
    result, env = trained(name, **choice, callbacks=[reports.append])
    assert differ(reports[0].policy, result.policy)
    chex.assert_tree_all_finite(result.policy)
    memory = jax.eval_shape(lambda: result.policy.init_memory(KEY, 1))
    vectors = {None: int(name in ("MemoryDDPG", "DADS")), "GRU": 1, "LSTM": 2}[choice["memory"]]
    assert sum(leaf.size > 0 for leaf in jax.tree.leaves(memory)) == vectors * (2 if name in ("MAPPO", "IPPO") else 1)
    priorities = array_names.flatten(result.state).get("replay/sampler/masses")
    assert (priorities is not None) == (choice["sampler"] == "prioritised")
    if choice["source"] != "recorded data" and name.lower() in RELEASED_ALGORITHMS:  # Programs read these by name.
        released = (RELEASED / name.lower() / "metrics.csv").read_text().splitlines()[0].split(",")
        assert set(released) - set(result.history) == {"eval_return"}
    assert jaxrl.data.record(result.policy, env, episodes=2).lengths.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["Rainbow", "CrossQ", "MAPPO"])
def test_noise_scales_batch_statistics_and_groups_of_members_resume_bit_for_bit(name, tmp_path):
    run = functools.partial(trained, name, actions=able(name, "actions")[0], source="JAX")
    run(out=tmp_path, callbacks=[stop_at(16)])
    resumed = run(out=tmp_path)[0]
    assert_identical(resumed.state, run()[0].state)
    assert_identical(jaxrl.load_policy(tmp_path), resumed.policy)


@pytest.mark.parametrize("name", ABILITIES)
def test_it_refuses_the_rest(name):
    usual = {axis: able(name, axis)[0] for axis in ("actions", "source")}
    reasons = {
        "actions": f"{name} cannot act in .*; use ",
        "memory": "unexpected keyword argument 'memory'",
        "sampler": "unexpected keyword argument 'sampler'",
        "source": "use train_offline|needs a JAX environment|or an off-policy agent|its own exploring|for each member",
    }
    refused = [(axis, value) for axis in AXES for value in AXES[axis] if value not in ABILITIES[name]]
    assert refused
    for axis, value in refused:
        with pytest.raises((TypeError, ValueError), match=reasons[axis]):
            trained(name, **usual | {axis: value})
