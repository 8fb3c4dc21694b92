"""A pool over a vector environment of Gymnasium's kind, in any of its three reset modes."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from jaxrl.core import host_arrays, spaces, value_checks
from jaxrl.core.spaces import Spec
from jaxrl.envs.host.pool import Leaves, Outcome, set_attribute
from jaxrl.envs.info import numbers_of_each


def mode_of(env: Any) -> AutoresetMode:
    """The attribute comes first, because on Gymnasium 1.3 instances share their `metadata`."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


class Vectorized:
    def __init__(self, env: Any, spec: Spec, *, takes_seeds: bool = True) -> None:
        self._env, self._space, self._mode, self._takes_seeds = env, spec.observation_space, mode_of(env), takes_seeds
        self._action_space, self._action_structure = spec.action_space, spaces.innermost(spec.action_space)[1]
        self._dropped = spaces.dropped_keys(env.single_observation_space, self._space)
        self.size = int(env.num_envs)
        self._ended = np.zeros(self.size, bool)
        self.watch((), False)

    def watch(self, keys: tuple[str, ...], every_step: bool) -> None:
        self._info_keys, self._every_info = keys, every_step

    def set_attributes(self, values: Mapping[str, object]) -> None:
        inner = self._env.unwrapped
        for name, value in values.items():
            if not isinstance(inner, AsyncVectorEnv):
                for env in inner.envs if isinstance(inner, SyncVectorEnv) else [self._env]:
                    set_attribute(env, name, value)
            elif all(inner.call("has_wrapper_attr", name)):
                inner.set_attr(name, [value] * self.size)
            else:
                raise ValueError(f"the environment has no attribute {name!r} to change.")

    def reset(self, seeds: list[int]) -> Leaves:
        self._ended = np.zeros(self.size, bool)
        with _deaths_explained(self._env):
            return self._observations(self._env.reset(seed=seeds[0] if self._takes_seeds else None)[0])

    def step(self, actions: Leaves) -> Outcome:
        outcome, info = self._raw_step(actions)
        ended = outcome.terminated | outcome.truncated
        if self._mode == AutoresetMode.NEXT_STEP:
            if ended.any() and _finals(info) is not None:
                raise ValueError(
                    "the vector environment gives final observations, so it resets in the same step; say so with "
                    "metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP} in its class."
                )
            outcome.valid, self._ended = ~self._ended, ended & ~self._ended
        elif ended.any() and self._mode == AutoresetMode.SAME_STEP:
            outcome.next_obs = self._with_finals(outcome.obs, info, ended)
            _warn_if_overwritten(outcome)
        elif ended.any():
            with _deaths_explained(self._env):
                fresh = self._observations(self._env.reset(options={"reset_mask": ended.copy()})[0])
            # Only these rows: the others may have passed through a wrapper a second time.
            outcome.obs = [np.where(ended, new.T, old.T).T for new, old in zip(fresh, outcome.obs, strict=True)]
        return outcome

    def render(self) -> Any:
        return self._env.render()[0] if getattr(self._env, "render_mode", None) == "rgb_array" else None

    def _raw_step(self, actions: Leaves) -> tuple[Outcome, dict[str, Any]]:
        ordered = spaces.in_declared_order(self._action_space, self._action_structure.unflatten(actions))
        with _deaths_explained(self._env):
            obs, rewards, terminated, truncated, info = self._env.step(ordered)
        leaves, shape = self._observations(obs), (self.size,)
        outcome = Outcome(
            obs=leaves,
            next_obs=leaves,
            rewards=host_arrays.copied("reward", rewards, shape, "one step"),
            terminated=_flags("terminated", terminated, shape),
            truncated=_flags("truncated", truncated, shape),
            valid=np.ones(shape, bool),
        )
        if info:
            outcome.infos = self._infos(info, outcome.terminated | outcome.truncated)
        return outcome, info

    def _infos(self, info: Any, ended: np.ndarray) -> dict[int, dict[str, float]]:
        """After a reset in the same step, `info` is the new episode's, and "final_info" the old one's."""
        keys, finished = self._info_keys, np.flatnonzero(ended)
        finals = info.get("final_info", info) if isinstance(info, Mapping) else [x.get("final_info", x) for x in info]
        found = numbers_of_each(finals, keys, finished) if len(finished) else {}
        return found | numbers_of_each(info, keys, np.flatnonzero(~ended)) if self._every_info else found

    def _with_finals(self, obs: Leaves, info: dict[str, Any], ended: np.ndarray) -> Leaves:
        if (finals := _finals(info)) is None:
            raise ValueError(
                "the vector environment's metadata says that it resets in the same step, but its info has no "
                "'final_obs'. If its class has no metadata of its own, another one may have written that; give it some."
            )
        successors = [leaf.copy() for leaf in obs]
        for index in np.flatnonzero(ended):
            final = host_arrays.observation(self._space, spaces.without(finals[index], self._dropped))
            for leaf, part in zip(successors, final, strict=True):
                leaf[index] = part
        return successors

    def _observations(self, obs: Any) -> Leaves:
        return host_arrays.observation(self._space, spaces.without(obs, self._dropped), (self.size,))


def _flags(name: str, values: object, shape: tuple[int, ...]) -> np.ndarray:
    flags = host_arrays.copied(name, values, shape, "one step")
    if flags.dtype.kind == "f" and not np.isfinite(flags).all():
        raise value_checks.InvalidValueError(name)
    return flags.astype(bool)


def _finals(info: Any) -> Any:
    """Each instance's final observation, from a dictionary of infos or a list of them; `None` if there are none."""
    for key in ("final_obs", "final_observation"):
        if isinstance(info, dict) and key in info:
            return info[key]
        if isinstance(info, list | tuple) and any(key in each for each in info):
            return [each.get(key) for each in info]
    return None


@contextlib.contextmanager
def _deaths_explained(env: Any) -> Iterator[None]:
    try:
        yield
    except (EOFError, BrokenPipeError, ConnectionResetError) as error:
        if not isinstance(env.unwrapped, AsyncVectorEnv):
            raise
        raise RuntimeError(
            f"lost the connection to the vector environment; a worker may have died: {error!r}"
        ) from error


def _warn_if_overwritten(outcome: Outcome) -> None:
    for index in np.flatnonzero(outcome.truncated & ~outcome.terminated):
        pairs = [
            (a[index], b[index]) for a, b in zip(outcome.obs, outcome.next_obs, strict=True) if a.dtype.kind == "f"
        ]
        if pairs and all(np.array_equal(a, b) for a, b in pairs):
            warnings.warn(
                "a final observation equals the first one of the next episode. If the environment reuses one array, "
                "the vector environment has lost the real one; return copies, or pass jaxrl the factory.",
                stacklevel=1,
            )
