"""The speed workloads, stated once for jaxrl and its peers.

With `is_small`, each peer also runs with one XLA thread, which may suit it better. `beside` names a variant of the
workload for jaxrl to run in place of a peer, and `settings` are given to jaxrl's agent over its defaults. A run
that `is_short` has no time to learn in, and is not scored.
"""

_PPO = {
    "algorithm": "ppo",
    "task": "CartPole-v1",
    "hidden": (64, 64),
    "activation": "tanh",
    "num_envs": 4,
    "rollout_length": 128,
    "epochs": 4,
    "minibatches": 4,
    "learning_rate": 1e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip": 0.2,
    "entropy_coef": 0.01,
    "value_coef": 0.5,
    "max_grad_norm": 0.5,
    "peers": ["rejax"],
}
_SMALL = {"is_small": True}
_REPLAY = {"learning_rate": 1e-3, "gamma": 0.99, "activation": "relu", "buffer_size": 100_000}
_SAC = _REPLAY | {"algorithm": "sac", "task": "Pendulum-v1", "num_envs": 1, "warmup_steps": 100, "tau": 0.005}
_SAC |= _SMALL | {"peers": ["rejax"]}
_ON_GYMNASIUM = {"backend": "gymnasium", "peers": ["sb3", "sbx"]}

WORKLOADS = {
    "ppo-small": _PPO | _SMALL | {"steps": 4 * 128 * 400},
    "ppo-wide": _PPO | _SMALL | {"steps": 64 * 128 * 100, "num_envs": 64, "minibatches": 8},
    "ppo-sweep": _PPO | {"steps": 4 * 128 * 200, "seeds": 16},
    "ppo-pendulum": _PPO
    | _SMALL
    | {
        "task": "Pendulum-v1",
        "steps": 4 * 1024 * 74,
        "rollout_length": 1024,
        "epochs": 2,
        "minibatches": 16,
        "activation": "relu",
        "gamma": 0.9,
        "entropy_coef": 0.0,
        "max_grad_norm": None,
    },
    "dqn": _REPLAY
    | _SMALL
    | {
        "algorithm": "dqn",
        "task": "CartPole-v1",
        "peers": ["flashbax"],
        "steps": 100_000,
        "num_envs": 8,
        "hidden": (64, 64),
        "batch_size": 128,
        "warmup_steps": 1_000,
        "final_epsilon": 0.05,
        "exploration_share": 0.2,
        "target_period": 100,
        "max_grad_norm": 10.0,
    },
    "sac-small": _SAC | {"steps": 10_000, "hidden": (64, 64), "batch_size": 100, "buffer_size": 10_000},
    "sac": _SAC | {"steps": 4_000, "hidden": (256, 256), "batch_size": 256},
    # A step is one round. The score is the share of draws that fall on the half of the items with 9 times the priority.
    "replay": {
        "algorithm": "replay",
        "peers": ["flashbax"],
        "steps": 20_000,
        "capacity": 2**20,
        "width": 42,
        "added": 16,
        "batch_size": 256,
        "alpha": 0.6,
    },
    # Each run is a new process, timed from outside to the end of its first iteration.
    "cold-start": _PPO | {"steps": 4 * 128, "is_cold": True},
}
WORKLOADS["warm-start"] = WORKLOADS["cold-start"] | {"is_cached": True}
# Two processes train at the same time, and a run lasts until both are done.
WORKLOADS["two-at-once"] = WORKLOADS["ppo-small"] | {"copies": 2, "peers": []}
WORKLOADS["host-light"] = _PPO | _ON_GYMNASIUM | {"steps": 4 * 128 * 100}
WORKLOADS["host-mujoco"] = WORKLOADS["host-light"] | {
    "task": "HalfCheetah-v5",
    "steps": 16 * 128 * 40,
    "num_envs": 16,
    "processes": 2,
}
_ATARI = {"task": "ALE/Pong-v5", "hidden": (), "activation": "relu", "peers": ["sb3"], "is_short": True}
WORKLOADS["atari-ppo"] = _PPO | _ATARI | {"num_envs": 8, "steps": 8 * 128 * 3, "learning_rate": 2.5e-4, "clip": 0.1}
WORKLOADS["atari-dqn"] = _REPLAY | _ATARI
WORKLOADS["atari-dqn"] |= {
    "algorithm": "dqn",
    "steps": 2_000,
    "num_envs": 4,
    "batch_size": 32,
    "buffer_size": 10_000,
    "warmup_steps": 100,
    "learning_rate": 1e-4,
    "final_epsilon": 0.01,
    "exploration_share": 0.1,
    "target_period": 250,
    "max_grad_norm": 10.0,
}
WORKLOADS["minatar"] = _PPO | {
    "task": "Breakout-MinAtar",
    "backend": "gymnax",
    "hidden": (),
    "activation": "relu",
    "steps": 32 * 64 * 25,
    "num_envs": 32,
    "rollout_length": 64,
}

# The runs that take hours, with the agents' default sizes written out.
_CHEETAH = {"task": "HalfCheetah-v5", "backend": "gymnasium", "num_envs": 1, "peers": ["sbx"], "is_short": True}
_SOFT = {"hidden": (256, 256), "batch_size": 256, "warmup_steps": 20, "updates": 1, "policy_delay": 1, "critics": 2}
_DROQ = {"updates": 20, "policy_delay": 20, "layer_norm": True, "dropout": 0.01}
_RECURRENT = {"hidden": (64, 64), "rollout_length": 128, "epochs": 4, "minibatches": 4, "sequence_length": 16}
WORKLOADS |= {
    "host-sac": _CHEETAH | {"algorithm": "SAC", "steps": 2_500, "settings": _SOFT},
    "host-tqc": _CHEETAH | {"algorithm": "TQC", "steps": 1_200, "settings": _SOFT | {"quantiles": 25}},
    "host-droq": _CHEETAH | {"algorithm": "DroQ", "steps": 120, "settings": _SOFT | _DROQ},
    "host-crossq": _CHEETAH
    | {"algorithm": "CrossQ", "steps": 140, "settings": _SOFT | {"critic_hidden": (1024, 1024), "policy_delay": 3}},
    "host-lstm": _CHEETAH
    | {
        "algorithm": "PPO",
        "peers": ["sb3"],
        "num_envs": 8,
        "steps": 8 * 128 * 12,
        "settings": _RECURRENT | {"memory": "lstm", "memory_size": 128},
    },
}

# What a richer network costs.
_NARROW = {"hidden": (128, 128), "batch_size": 256, "warmup_steps": 100}
_PENDULUM = {"task": "Pendulum-v1", "num_envs": 1, "peers": [], "steps": 4_000}
_CARTPOLE = {"task": "CartPole-v1", "peers": []}
_PLAIN_SAC = {"name": "our SAC", "algorithm": "SAC", "settings": _NARROW}
_Q = {"hidden": (64, 64), "batch_size": 128, "updates": 1}
WORKLOADS |= {
    "layer-norm": _PENDULUM | {"algorithm": "SAC", "settings": _NARROW | {"layer_norm": True}, "beside": _PLAIN_SAC},
    "tqc": _PENDULUM | {"algorithm": "TQC", "settings": _NARROW, "beside": _PLAIN_SAC},
    "rainbow": _CARTPOLE
    | {
        "algorithm": "Rainbow",
        "num_envs": 1,
        "steps": 10_000,
        "settings": _Q,
        "beside": {"name": "our DQN", "algorithm": "DQN"},
    },
    "gru": _CARTPOLE
    | {
        "algorithm": "PPO",
        "num_envs": 16,
        "steps": 16 * 128 * 60,
        "settings": _RECURRENT | {"memory": "gru", "memory_size": 64},
        "beside": {"name": "no kernels", "variables": {"JAXRL_KERNELS": "off"}},
    },
    "own-mlp": WORKLOADS["ppo-small"]
    | {"peers": [], "is_own_network": True, "beside": {"name": "our MLP", "is_own_network": False}},
}

# For accelerator.py, and its sizes for a CPU.
ACCELERATOR = {
    "ppo": WORKLOADS["ppo-wide"] | {"num_envs": 4096, "steps": 4096 * 128 * 50},
    "sweep": WORKLOADS["ppo-sweep"] | {"seeds": 1024, "steps": 4 * 128 * 100},
    "sac": WORKLOADS["sac"] | {"steps": 6_000},
    "replay": WORKLOADS["replay"] | {"steps": 10_000},
}
SMALL = {
    "ppo": {"num_envs": 16, "steps": 16 * 128 * 4},
    "sweep": {"seeds": 2, "steps": 4 * 128 * 4},
    "sac": {"steps": 200, "hidden": (16, 16)},
    "replay": {"steps": 100, "capacity": 2**13},
}
