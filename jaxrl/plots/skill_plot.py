"""A picture of where each skill goes."""

from collections.abc import Sequence

import numpy as np

from jaxrl import spaces
from jaxrl.agents.skills.policy import SkillPolicy
from jaxrl.core import modes
from jaxrl.core.types import ArrayLike
from jaxrl.data.recording import record
from jaxrl.envs.registry import Env
from jaxrl.interfaces.protocols import Policy
from jaxrl.plots.figures import Axes
from jaxrl.system import extras

_DIRECTIONS = 8


@modes.on_host()
def plot_skills(
    policy: Policy,
    env: Env,
    *,
    skills: Sequence[ArrayLike] | None = None,
    episodes: int = 5,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw each skill's paths through its first two features, or its one against time; return Matplotlib's axes.

    Args:
        policy: A DADS policy. The exploring one shows how much the paths vary.
        skills: By default every discrete one, or eight continuous ones that lie far apart.
    """
    if not isinstance(policy, SkillPolicy):
        raise TypeError(f"plot_skills needs the policy of a DADS run, but got a {type(policy).__name__}.")
    if ax is None:
        _, ax = extras.load("matplotlib.pyplot", extra="plot").subplots(figsize=(6, 5), layout="constrained")
    count = len(policy.skills.features(spaces.zeros(policy.spec.observation_space)))
    names = ["step"] * (count == 1) + [f"feature {index}" for index in policy.skills.chosen or range(count)]
    for index, skill in enumerate(_spread_out(policy) if skills is None else skills):
        for number, episode in enumerate(record(policy.with_skill(skill), env, episodes=episodes, seed=seed)):
            path = np.asarray(policy.skills.features(episode.obs))
            path = np.column_stack([np.arange(len(path)), path]) if count == 1 else path
            label = f"skill {np.round(skill, 1)}" if number == 0 else None
            ax.plot(*path.T[:2], color=f"C{index}", alpha=0.6, marker="o", markevery=[-1], label=label)
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small")
    return ax


def _spread_out(policy: SkillPolicy) -> Sequence[int | np.ndarray]:
    size = policy.skills.size
    if not policy.skills.continuous:
        return range(size)
    if size == 1:
        return list(np.linspace(-1, 1, _DIRECTIONS)[:, None])
    angles = 2 * np.pi * np.arange(_DIRECTIONS)[:, None] / _DIRECTIONS
    return list(np.cos(angles - np.pi * np.arange(size) / size))
