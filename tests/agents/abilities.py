"""The table of agents. An entry puts its agent through every suite, and into the manual's table of abilities.

The suites are test_contract.py, the probe tasks, the checking modes, ONNX, two devices, stored runs and kills. Each
makes a tiny agent from the entry, unless it has a case of its own under that name, for a particular branch.
"""

import dataclasses

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import jaxrl

_BOUNDED = Box(1.0, 5.0, (2,))
ACTIONS = {
    "`Discrete`": Discrete(3, start=2),
    "bounded `Box`": _BOUNDED,
    "unbounded `Box`": Box(-float("inf"), float("inf"), (2,)),
    "`MultiDiscrete`": MultiDiscrete([2, 3]),
    "`MultiBinary`": MultiBinary(2),
    "nested": Tuple([Discrete(2), Dict(push=_BOUNDED)]),
    "a team's": Dict(one=Discrete(2), two=_BOUNDED),
}
MEMORIES = ("GRU", "LSTM")
SAMPLERS = ("uniform", "prioritised")
SOURCES = ("JAX", "Python", "recorded data")
AXES = {"actions": tuple(ACTIONS), "memory": MEMORIES, "sampler": SAMPLERS, "source": SOURCES}


@dataclasses.dataclass(frozen=True)
class Entry:
    """How to test an agent.

    Args:
        abilities: What it works with. It must refuse the rest of `AXES`.
        task: A built-in task that it can train on.
        settings: What it needs to be tiny, or to run at all, beyond the standard settings.
        probe: Given these further settings, it must learn the probe tasks. Those in `cases.CASES` do anyway.
        devices: Train it on two devices. False where it takes its gradient step from another agent.
        kills: Kill and resume its process. False where it is stored as another agent is.
    """

    kind: type
    abilities: tuple[str, ...]
    task: str
    settings: dict = dataclasses.field(default_factory=dict)
    probe: dict | None = None
    devices: bool = True
    kills: bool = True

    @property
    def is_online(self):
        return "JAX" in self.abilities

    @property
    def has_replay(self):
        return "uniform" in self.abilities

    def settings_from(self, common):
        """Those of a suite's settings that the agent has, and its own."""
        names = {field.name for field in dataclasses.fields(self.kind) if field.init}
        return {name: value for name, value in common.items() if name in names} | self.settings

    def agent(self, common, **settings):
        return self.kind(**self.settings_from(common) | settings)


def follow_the_pole(obs):
    return obs[2] + obs[3] > 0


_LIVE, _OFFLINE = SOURCES[:2], SOURCES[2:]
_DISCRETE, _BOX, _TEAM = "`Discrete`", "bounded `Box`", "a team's"
_REPLAY = (*MEMORIES, *SAMPLERS, *SOURCES)
_Q, _DDPG, _SAC = (_DISCRETE, *_REPLAY), (_BOX, *_REPLAY), (_DISCRETE, _BOX, *_REPLAY)
_VARIANT = {"devices": False, "kills": False}
_ENTRIES = [
    Entry(jaxrl.PPO, (*ACTIONS, *MEMORIES, *_LIVE), "Pendulum-v1"),
    Entry(jaxrl.APPO, (*ACTIONS, *MEMORIES, *_LIVE), "CartPole-v1"),
    Entry(jaxrl.DQN, _Q, "CartPole-v1"),
    Entry(jaxrl.C51, _Q, "CartPole-v1", {"atoms": 3}, **_VARIANT),
    Entry(jaxrl.Rainbow, _Q, "CartPole-v1", probe={"v_min": -2.0, "v_max": 2.0, "atoms": 9, "n_step": 2}, kills=False),
    Entry(jaxrl.QRDQN, _Q, "CartPole-v1", {"quantiles": 3}, **_VARIANT),
    Entry(jaxrl.IQN, _Q, "CartPole-v1", {"quantiles": 3}, kills=False),
    Entry(jaxrl.PQN, (_DISCRETE, *MEMORIES, *_LIVE), "CartPole-v1", probe={}, kills=False),
    Entry(jaxrl.DDPG, _DDPG, "Pendulum-v1", devices=False),
    Entry(jaxrl.TD3, _DDPG, "Pendulum-v1"),
    Entry(jaxrl.SAC, _SAC, "Pendulum-v1"),
    Entry(jaxrl.REDQ, _SAC, "Pendulum-v1", **_VARIANT),
    Entry(jaxrl.DroQ, _SAC, "Pendulum-v1", probe={"updates": 2, "policy_delay": 2}, **_VARIANT),
    Entry(jaxrl.TQC, _DDPG, "Pendulum-v1", {"quantiles": 3}, probe={"quantiles": 5}, **_VARIANT),
    Entry(jaxrl.CrossQ, (_BOX, *SAMPLERS, *SOURCES), "Pendulum-v1", probe={"critic_hidden": (32,)}, kills=False),
    Entry(
        jaxrl.XQC,
        (_BOX, *SAMPLERS, *SOURCES),
        "Pendulum-v1",
        {"atoms": 11},
        probe={"critic_hidden": (32,), "alpha": 0.01},
        kills=False,
    ),
    Entry(jaxrl.MemoryDDPG, (_BOX, *SAMPLERS, *SOURCES), "Pendulum-v1"),
    Entry(jaxrl.DADS, (_DISCRETE, _BOX, *SAMPLERS, *_LIVE), "PointGoal-v0"),
    Entry(jaxrl.MADDPG, (_TEAM, *SAMPLERS, *_LIVE), "Spread-v0"),
    Entry(jaxrl.MAPPO, (_TEAM, *MEMORIES, *_LIVE), "Spread-v0", kills=False),
    Entry(jaxrl.IPPO, (_TEAM, *MEMORIES, *_LIVE), "Spread-v0", **_VARIANT),
    Entry(jaxrl.SelfPlayPPO, (*ACTIONS, *_LIVE), "TicTacToe-v0", kills=False),
    Entry(jaxrl.AlphaZero, (_DISCRETE, "JAX"), "TicTacToe-v0", {"simulations": 2}, kills=False),
    Entry(jaxrl.MAML, (*ACTIONS, "JAX"), "PointGoal-v0"),
    Entry(jaxrl.BC, (*ACTIONS, *_OFFLINE), "CartPole-v1"),
    Entry(jaxrl.MARWIL, (*ACTIONS, *_OFFLINE), "CartPole-v1"),
    Entry(jaxrl.IQL, _SAC, "CartPole-v1", probe={}, **_VARIANT),
    Entry(jaxrl.TD3BC, _DDPG, "Pendulum-v1", kills=False),
    Entry(jaxrl.PPOLagrangian, (*ACTIONS, *MEMORIES, *_LIVE), "BitFlip-v0", {"cost_key": "is_success"}, kills=False),
    Entry(jaxrl.DAgger, (*ACTIONS, *_LIVE), "CartPole-v1", {"expert": follow_the_pole, "updates": 1}, kills=False),
]
AGENTS = {entry.kind.__name__.lower(): entry for entry in _ENTRIES}
ONLINE = {name: entry for name, entry in AGENTS.items() if entry.is_online}
ABILITIES = {entry.kind.__name__: entry.abilities for entry in _ENTRIES}
