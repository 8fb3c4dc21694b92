"""Stable-Baselines3's names, and its zoo's, so that errors point to ours and not to a look-alike."""

from collections.abc import Iterable

# The candidates, of which the first that the agent or the command has is meant.
_COUNTERPARTS = {
    "action_noise": ("noise",),
    "activation_fn": ("activation",),
    "batch_size": ("minibatches",),
    "clip_range": ("clip",),
    "clip_range_vf": ("value_clip",),
    "ent_coef": ("entropy_coef", "alpha"),
    "env_kwargs": ("task_settings",),
    "env_wrapper": ("wrappers",),
    "eval_freq": ("eval_every",),
    "exploration_final_eps": ("epsilon",),
    "exploration_fraction": ("epsilon",),
    "exploration_initial_eps": ("epsilon",),
    "gradient_steps": ("updates",),
    "info_keywords": ("info_keys",),
    "learning_starts": ("warmup_steps",),
    "log_folder": ("out",),
    "log_interval": ("log_every",),
    "lr": ("learning_rate",),
    "n_critics": ("critics",),
    "n_envs": ("num_envs",),
    "n_epochs": ("epochs",),
    "n_eval_episodes": ("eval_episodes",),
    "n_steps": ("n_step", "rollout_length"),
    "n_timesteps": ("steps",),
    "net_arch": ("hidden",),
    "norm_obs": ("normalize_observations",),
    "norm_reward": ("normalize_rewards",),
    "normalize": ("normalize_observations",),
    "normalize_advantage": ("normalize_advantages",),
    "policy_kwargs": ("hidden",),
    "save_freq": ("checkpoint_every",),
    "target_policy_noise": ("target_noise",),
    "target_update_interval": ("target_period",),
    "tensorboard_log": ("tensorboard",),
    "total_timesteps": ("steps",),
    "train_freq": ("rollout_length",),
    "verbose": ("progress",),
    "vf_coef": ("value_coef",),
} | dict.fromkeys(
    (
        "device",
        "optimize_memory_usage",
        "policy",
        "replay_buffer_class",
        "sde_sample_freq",
        "stats_window_size",
        "use_sde",
    ),
    (),
)
_CAVEATS = {
    "batch_size": "It counts the minibatches: num_envs * rollout_length / batch_size.",
    "exploration_final_eps": "It is a schedule, such as linear(start=1, end=0.05, until=0.1).",
    "normalize": "Rewards have normalize_rewards.",
    "policy_kwargs": "There are activation and network too.",
    "target_update_interval": "It counts gradient steps.",
    "vf_coef": "Double the value, since the value loss here is half the squared error.",
}
_CAVEATS["exploration_fraction"] = _CAVEATS["exploration_initial_eps"] = _CAVEATS["exploration_final_eps"]


def pointer(name: str, valid: Iterable[str]) -> str | None:
    """The end of a sentence, if `name` is one of theirs and `valid` are an agent's settings or a command's flags."""
    ours = {_plain(option): option for option in valid}
    if "learning_rate" not in ours or (theirs := _plain(name)) not in _COUNTERPARTS:
        return None
    if (found := next((ours[each] for each in _COUNTERPARTS[theirs] if each in ours), None)) is None:
        return "; Stable-Baselines3 has that, and the manual's page 'Coming from' says what to use here."
    return f"; did you mean {found!r}? {_CAVEATS.get(theirs, '')}".rstrip()


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()
