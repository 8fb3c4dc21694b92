"""The speed workloads, stated once for jaxrl and its peers.

`over_release` and `over_peer` are the least speeds that pass, as multiples of the release's and the peer's, and
`least_score` is the least result. With `configures_cpu`, jaxrl calls `configure_cpu()`, as its command would.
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
    "least_score": 400,
}
_SMALL = {"configures_cpu": True}
_REPLAY = {"learning_rate": 1e-3, "gamma": 0.99, "activation": "relu", "buffer_size": 100_000}
_SAC = _REPLAY | {"algorithm": "sac", "task": "Pendulum-v1", "num_envs": 1, "warmup_steps": 100, "tau": 0.005}
_SAC |= _SMALL | {"peers": ["rejax"], "least_score": -400}
_ON_GYMNASIUM = {"backend": "gymnasium", "peers": ["sb3", "sbx"]}

WORKLOADS = {
    "ppo-small": _PPO | _SMALL | {"over_release": 1.7, "steps": 4 * 128 * 400},
    "ppo-wide": _PPO | _SMALL | {"over_release": 1.35, "steps": 64 * 128 * 100, "num_envs": 64, "minibatches": 8},
    "ppo-sweep": _PPO | {"over_release": 1.3, "steps": 4 * 128 * 200, "seeds": 16},
    "ppo-pendulum": _PPO
    | _SMALL
    | {
        "task": "Pendulum-v1",
        "over_release": 1.7,
        "least_score": -600,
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
        "over_release": 1.9,
        "least_score": 100,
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
    "sac-small": _SAC
    | {"over_release": 1.7, "steps": 10_000, "hidden": (64, 64), "batch_size": 100, "buffer_size": 10_000},
    "sac": _SAC | {"over_release": 1, "steps": 4_000, "hidden": (256, 256), "batch_size": 256},
    # A step is one round. The score is the share of draws that fall on the half of the items with 9 times the priority.
    "replay": {
        "algorithm": "replay",
        "peers": ["flashbax"],
        "over_release": 1,
        "least_score": 0.7,
        "steps": 20_000,
        "capacity": 2**20,
        "width": 42,
        "added": 16,
        "batch_size": 256,
        "alpha": 0.6,
    },
    # Each run is a new process, timed from outside to the end of its first iteration.
    "cold-start": _PPO | {"over_release": 1, "steps": 4 * 128, "is_cold": True, "least_score": None},
}
WORKLOADS["warm-start"] = WORKLOADS["cold-start"] | {"over_release": None, "is_cached": True}
# Two processes train at the same time, and a run lasts until both are done.
WORKLOADS["two-at-once"] = WORKLOADS["ppo-small"] | {"over_release": 1, "copies": 2, "peers": []}
WORKLOADS["host-light"] = _PPO | _ON_GYMNASIUM | {"over_release": 1.7, "steps": 4 * 128 * 100, "least_score": 300}
WORKLOADS["host-mujoco"] = WORKLOADS["host-light"] | {
    "task": "HalfCheetah-v5",
    "over_release": 1.5,
    "least_score": 100,
    "steps": 16 * 128 * 40,
    "num_envs": 16,
    "processes": 2,
}
# The runs on pixels are too short to learn in, so they are not scored.
_ATARI = {"task": "ALE/Pong-v5", "hidden": (), "activation": "relu", "peers": ["sb3"], "least_score": None}
_ATARI |= {"over_release": 1, "over_peer": 1.2}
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
    "over_release": 1,
    "least_score": 2,
    "steps": 32 * 64 * 25,
    "num_envs": 32,
    "rollout_length": 64,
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
