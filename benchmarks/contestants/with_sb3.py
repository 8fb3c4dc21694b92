"""Stable-Baselines3, and SBX, which has its interface. Both step their environments in this process."""

import importlib

import ale_py  # noqa: F401
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from contestants import pick


def prepare(library, w):
    algorithm = getattr(importlib.import_module(library.replace("sb3", "stable_baselines3")), w["algorithm"].upper())
    settings = pick(w, "learning_rate", "gamma", "max_grad_norm") | SETTINGS[w["algorithm"]](w)
    is_atari, models = w["task"].startswith("ALE/"), []
    # Both default to separate networks with tanh, and to one shared Nature CNN. SB3 says that small networks are slower
    # on a GPU; SBX leaves that to JAX.
    settings |= {} if is_atari else {"device": "cpu", "policy_kwargs": {"net_arch": list(w["hidden"])}}

    def run(seed):
        # SBX compiles again for each new model, so both go on training the first.
        if not models:
            env = atari(w, seed) if is_atari else make_vec_env(w["task"], w["num_envs"], seed=seed)
            models.append(algorithm("CnnPolicy" if is_atari else "MlpPolicy", env, seed=seed, **settings))
        return models[0].learn(w["steps"])

    return run, lambda model: evaluate_policy(model, make_vec_env(w["task"], 2, seed=1000), n_eval_episodes=2)[0]


def atari(w, seed):
    """The wrapper skips the frames, so the game must not."""
    return VecFrameStack(make_atari_env(w["task"], w["num_envs"], seed=seed, env_kwargs={"frameskip": 1}), 4)


def for_ppo(w):
    return {
        "gae_lambda": w["gae_lambda"],
        "n_steps": w["rollout_length"],
        "n_epochs": w["epochs"],
        "batch_size": w["rollout_length"] * w["num_envs"] // w["minibatches"],
        "clip_range": w["clip"],
        "clip_range_vf": w["clip"],
        "ent_coef": w["entropy_coef"],
        "vf_coef": w["value_coef"],
    }


def for_dqn(w):
    return pick(w, "batch_size", "buffer_size") | {
        "learning_starts": w["warmup_steps"],
        "train_freq": 1,
        "target_update_interval": w["target_period"] * w["num_envs"],
        "exploration_fraction": w["exploration_share"],
        "exploration_final_eps": w["final_epsilon"],
    }


SETTINGS = {"ppo": for_ppo, "dqn": for_dqn}
