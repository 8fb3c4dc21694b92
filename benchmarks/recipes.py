"""What time_to_score.py races. jaxrl's were chosen on seeds from 100 up, and the peers' are RL Baselines3 Zoo's."""

import importlib
from functools import partial

SCORES = {"LunarLander-v3": 200, "HalfCheetah-v5": 4000, "Hopper-v5": 2000}


def with_jaxrl(algorithm, task, seed, judge, *, steps, num_envs, processes=0, **settings):
    import jaxrl

    agent, env = getattr(jaxrl, algorithm)(**settings), jaxrl.make(task, num_envs=num_envs, processes=processes)
    callbacks = [lambda report: judge(lambda: report.policy, report.step)]
    jaxrl.train(agent, env, steps=steps, seed=seed, log_every=steps // 200, callbacks=callbacks, progress=False)


def with_peer(library, algorithm, task, seed, judge, *, steps, n_envs=1, normalize=False, **settings):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = make_vec_env(task, n_envs, seed=seed)
    env = VecNormalize(env, gamma=settings["gamma"]) if normalize else env
    if library == "sbx" and algorithm == "PPO" and "policy_kwargs" in settings:
        settings["policy_kwargs"]["activation_fn"] = importlib.import_module("flax.linen").relu
    model = getattr(importlib.import_module(library), algorithm)("MlpPolicy", env, seed=seed, device="cpu", **settings)

    def policy(obs):
        return model.predict(env.normalize_obs(obs) if normalize else obs, deterministic=True)[0]

    model.learn(steps, callback=lambda *_: judge(lambda: policy, model.num_timesteps) or True)


_NARROW_SAC = {"hidden": (128, 128), "batch_size": 128, "rollout_length": 2, "updates": 8, "warmup_steps": 5_000}
_NARROW_SAC |= {"tau": 0.01, "n_step": 1}
_STEADY_PPO = {"rollout_length": 128, "learning_rate": 5e-4, "gae_lambda": 0.95, "entropy_coef": 0.003}

_LANDER_PPO = {"steps": 1_000_000, "n_envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4}
_LANDER_PPO |= {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
_LANDER_DQN = {"steps": 100_000, "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000}
_LANDER_DQN |= {"learning_starts": 0, "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1}
_LANDER_DQN |= {"exploration_fraction": 0.12, "exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [256, 256]}}
_SAC = {"steps": 1_000_000, "learning_starts": 10_000}
_HOPPER_PPO = {"steps": 1_000_000, "normalize": True, "n_steps": 512, "batch_size": 32, "n_epochs": 5}
_HOPPER_PPO |= {"gamma": 0.999, "gae_lambda": 0.99}
_HOPPER_PPO["policy_kwargs"] = {"net_arch": [256, 256], "log_std_init": -2, "ortho_init": False}
_HOPPER_PPO |= {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "max_grad_norm": 0.7, "vf_coef": 0.835671}

# jaxrl's comes first.
RECIPES = {
    "LunarLander-v3": {
        "jaxrl PPO": partial(with_jaxrl, "PPO", steps=400_000, num_envs=16, processes=2),
        "SBX DQN": partial(with_peer, "sbx", "DQN", **_LANDER_DQN),
        "SBX PPO": partial(with_peer, "sbx", "PPO", **_LANDER_PPO),
        "SB3 DQN": partial(with_peer, "stable_baselines3", "DQN", **_LANDER_DQN),
        "SB3 PPO": partial(with_peer, "stable_baselines3", "PPO", **_LANDER_PPO),
    },
    "HalfCheetah-v5": {
        "jaxrl SAC": partial(with_jaxrl, "SAC", steps=100_000, num_envs=4, **_NARROW_SAC),
        "SBX SAC": partial(with_peer, "sbx", "SAC", **_SAC),
    },
    "Hopper-v5": {
        "jaxrl PPO": partial(with_jaxrl, "PPO", steps=500_000, num_envs=16, processes=2, **_STEADY_PPO),
        "SBX PPO": partial(with_peer, "sbx", "PPO", **_HOPPER_PPO),
    },
}
