"""MuJoCo Playground's registry."""

from jaxrl.envs import wrappers
from jaxrl.envs.adapters.brax import check_back_end, from_brax
from jaxrl.envs.vector import JaxEnv
from jaxrl.messages import names
from jaxrl.system import extras


def make(
    name: str,
    /,
    *,
    num_envs: int,
    max_episode_steps: int | None,
    domain_randomization: bool = False,
    **settings: object,
) -> JaxEnv:
    """The settings override the task's config. `impl` is "jax", since Warp is not supported."""
    registry = extras.load("mujoco_playground", extra="playground").registry
    names.look_up("MuJoCo Playground task", name, dict.fromkeys(registry.ALL_ENVS))
    randomizer = registry.get_domain_randomizer(name) if domain_randomization else None
    if domain_randomization and randomizer is None:
        raise ValueError(f"{name} has no domain randomisation; give jaxrl.envs.from_brax a randomizer of your own.")
    config = registry.get_default_config(name)
    for setting in settings:
        names.look_up(f"{name} setting", setting.split(".")[0], dict.fromkeys(config))
    config.update_from_flattened_dict({"impl": "jax"} | settings)
    check_back_end(config.impl)
    limit = config.episode_length if max_episode_steps is None else max_episode_steps
    env = from_brax(registry.load(name, config), num_envs=num_envs, max_episode_steps=limit, randomizer=randomizer)
    return env if config.action_repeat == 1 else wrappers.action_repeat(env, config.action_repeat)
