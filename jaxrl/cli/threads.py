"""When a command calls `configure_cpu`."""

from collections.abc import Mapping

from jaxrl import envs
from jaxrl.agents.common import registry
from jaxrl.kernels import library
from jaxrl.presets.config import chosen_settings
from jaxrl.system import cpu

# Nearly all of their arithmetic is in MLPs that the kernels serve. A built-in task is a few small operations.
_ALGORITHMS = ("appo", "ddpg", "dqn", "ppo", "sac", "td3")
_WIDEST, _MOST_ENVS = 256, 256


def configure_if_it_helps(algorithm: str, task: str, file: str | None, overrides: Mapping[str, object]) -> None:
    """This must come before the environment is made, which starts JAX."""
    if not cpu.has_started() and helps(algorithm, task, file, overrides):
        cpu.configure_cpu()


def helps(algorithm: str, task: str, file: str | None, overrides: Mapping[str, object]) -> bool:
    if algorithm not in _ALGORITHMS or task not in envs.tasks() or library.obstacle():
        return False
    chosen = vars(registry.look_up(algorithm).make()) | chosen_settings(algorithm, task, file=file, overrides=overrides)
    is_small = max(chosen["hidden"], default=0) <= _WIDEST and chosen["num_envs"] <= _MOST_ENVS
    return is_small and chosen["memory"] is None and chosen["backend"] in (None, "jaxrl")
