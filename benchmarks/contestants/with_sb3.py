"""Stable-Baselines3, and SBX, which has its interface. Both step their environments in this process."""

import importlib

import ale_py  # noqa: F401
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from contestants import pick


def prepare(library, w):
    is_atari, models = w["task"].startswith("ALE/"), []
    algorithm, policy, settings = recipe(w) if "settings" in w else plain(library, w, is_atari)

    def run(seed):
        # SBX compiles again for each new model, so both go on training the first.
        if not models:
            env = atari(w, seed) if is_atari else make_vec_env(w["task"], w["num_envs"], seed=seed)
            models.append(algorithm(policy, env, seed=seed, **settings))
        return models[0].learn(w["steps"])

    return run, lambda model: evaluate_policy(model, make_vec_env(w["task"], 2, seed=1000), n_eval_episodes=2)[0]


def plain(library, w, is_atari):
    """The algorithm, its policy and its settings."""
    algorithm = getattr(importlib.import_module(library.replace("sb3", "stable_baselines3")), w["algorithm"].upper())
    settings = pick(w, "learning_rate", "gamma", "max_grad_norm") | SETTINGS[w["algorithm"]](w)
    # Both default to separate networks with tanh, and to one shared Nature CNN. SB3 says that small networks are slower
    # on a GPU; SBX leaves that to JAX.
    settings |= {} if is_atari else {"device": "cpu", "policy_kwargs": {"net_arch": list(w["hidden"])}}
    return algorithm, "CnnPolicy" if is_atari else "MlpPolicy", settings


def recipe(w):
    """The same from jaxrl's `settings`: SB3-contrib's recurrent PPO, or one of SBX's kinds of SAC."""
    given = w["settings"]
    network = {"net_arch": {"pi": list(given["hidden"]), "qf": list(given.get("critic_hidden", given["hidden"]))}}
    if "memory" in given:
        network = {"net_arch": list(given["hidden"]), "lstm_hidden_size": given["memory_size"]}
        settings = {"n_steps": given["rollout_length"], "n_epochs": given["epochs"], "policy_kwargs": network}
        settings["batch_size"] = given["rollout_length"] * w["num_envs"] // given["minibatches"]
        return importlib.import_module("sb3_contrib").RecurrentPPO, "MlpLstmPolicy", settings
    names = {"critics": "n_critics", "quantiles": "n_quantiles", "dropout": "dropout_rate", "layer_norm": "layer_norm"}
    network |= {theirs: given[ours] for ours, theirs in names.items() if ours in given}
    settings = pick(given, "batch_size", "policy_delay") | {"gradient_steps": given["updates"]}
    settings |= {"learning_starts": given["warmup_steps"], "policy_kwargs": network}
    return getattr(importlib.import_module("sbx"), w["algorithm"].replace("DroQ", "SAC")), "MlpPolicy", settings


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
