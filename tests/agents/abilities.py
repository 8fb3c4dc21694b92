"""What each agent is meant to work with. test_contract.py holds the code to this, and the manual's table shows it."""

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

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

_LIVE, _SIMPLE = SOURCES[:2], AXES["actions"][:2]
_REPLAY = (*MEMORIES, *SAMPLERS, *SOURCES)
ABILITIES = {
    "PPO": (*ACTIONS, *MEMORIES, *_LIVE),
    "APPO": (*ACTIONS, *MEMORIES, *_LIVE),
    **dict.fromkeys(["DQN", "C51", "Rainbow", "QRDQN", "IQN"], ("`Discrete`", *_REPLAY)),
    "PQN": ("`Discrete`", *MEMORIES, *_LIVE),
    **dict.fromkeys(["DDPG", "TD3"], ("bounded `Box`", *_REPLAY)),
    **dict.fromkeys(["SAC", "REDQ", "DroQ"], (*_SIMPLE, *_REPLAY)),
    "TQC": ("bounded `Box`", *_REPLAY),
    "CrossQ": ("bounded `Box`", *SAMPLERS, *SOURCES),
    "MemoryDDPG": ("bounded `Box`", *SAMPLERS, *SOURCES),
    "DADS": (*_SIMPLE, *SAMPLERS, *_LIVE),
    "MADDPG": ("a team's", *SAMPLERS, *_LIVE),
    **dict.fromkeys(["MAPPO", "IPPO"], ("a team's", *MEMORIES, *_LIVE)),
    "MAML": (*ACTIONS, "JAX"),
    "BC": (*ACTIONS, "recorded data"),
    "MARWIL": (*ACTIONS, "recorded data"),
    "IQL": (*_SIMPLE, *_REPLAY),
    "TD3BC": ("bounded `Box`", *_REPLAY),
}
