"""Four sources of steps to compare or fit rewards on, from the most realistic to the least."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector.utils import batch_space

from jaxrl import spaces
from jaxrl.core import modes, validate
from jaxrl.core.steps import Steps
from jaxrl.core.types import PyTree
from jaxrl.data import record
from jaxrl.envs.policy_functions import PolicyFunction
from jaxrl.envs.registry import Env
from jaxrl.interfaces.protocols import Policy
from jaxrl.rewards.functions import bare
from jaxrl.spaces import Spec, check_spec
from jaxrl.spaces.trees import LeafSpace

# From batches of observations and actions to the successors.
Dynamics = Callable[[PyTree, PyTree], PyTree]


def rollout_steps(
    policy: Policy | PolicyFunction | None, env: Env, count: int, *, episodes: int = 100, seed: int = 0
) -> Steps:
    """`count` random steps of the episodes that `data.record` plays. A `policy` of `None` acts at random."""
    steps = record(policy, env, episodes=episodes, seed=seed).flatten()
    if len(steps) < validate.count("count", count):
        raise ValueError(f"{episodes} episodes gave only {len(steps)} of the {count} steps; raise episodes.")
    return steps.shuffled(seed=seed)[:count]


@modes.on_host()
def modelled_steps(dynamics: Dynamics, steps: Steps) -> Steps:
    """The steps' observations and actions, with the successors `dynamics(obs, actions)`. None is terminated."""
    obs, actions = jax.tree.map(jnp.asarray, (bare(steps).obs, steps.actions))
    return Steps(obs=obs, actions=actions, next_obs=dynamics(obs, actions))


def scrambled_steps(steps: Steps, *, seed: int = 0) -> Steps:
    """The observations, the actions and the successors, each shuffled apart. `terminated` stays with its successor."""
    steps, rng = bare(steps), np.random.default_rng(validate.seed("seed", seed))
    first, second, third = (steps[rng.permutation(len(steps))] for _ in range(3))
    return third.replace(obs=first.obs, actions=second.actions)


@modes.on_host()
def independent_steps(spec: Spec, count: int, *, seed: int = 0) -> Steps:
    """Independent draws from the spaces, by Gymnasium's rules: uniform within bounds, and normal without any."""
    check_spec(spec)
    seeds = np.random.default_rng(validate.seed("seed", seed))

    def draw(leaf: LeafSpace) -> np.ndarray:
        many = batch_space(leaf, validate.count("count", count))
        many.seed(int(seeds.integers(2**31)))
        return many.sample().astype(spaces.dtype_of(leaf))

    obs, actions, next_obs = (
        spaces.map_leaves(draw, space) for space in (spec.observation_space, spec.action_space, spec.observation_space)
    )
    return Steps(obs=obs, actions=actions, next_obs=next_obs)
