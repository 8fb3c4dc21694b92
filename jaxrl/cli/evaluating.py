"""The commands' evaluations, which may be long, and so report how far they are."""

import functools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.cli.alternatives import better_policies
from jaxrl.core.types import PyTree
from jaxrl.envs import info
from jaxrl.envs.registry import Env
from jaxrl.evaluation.episodes import Evaluation, info_means, watched_evaluation
from jaxrl.interfaces.protocols import Policy
from jaxrl.messages.names import printable
from jaxrl.spaces import games
from jaxrl.training.results import Result

_SECONDS_BETWEEN_REPORTS = 5.0
_SECONDS_WITHOUT_A_LIMIT = 30.0


def final_score(result: Result[PyTree], options: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """A run's last evaluation in words, or `None` if its options skip it; and a line for each policy that is better."""
    if result.env is None or not options["eval_episodes"]:
        return None, []
    keys = options.get("info_keys", ())
    play = functools.partial(
        after_training, env=result.env, episodes=options["eval_episodes"], progress=options["progress"]
    )
    score = play(result.policy, seed=options["seed"], info_keys=keys)
    text = f"mean return {score.mean_return:.1f} over {len(score.returns)} episodes{info_text(score, keys)}"
    text += " against random play" * games.is_game(result.env.observation_space)
    # The best checkpoint was chosen on the episodes of the run's own seed, which would flatter it.
    return text, list(better_policies(result, score, functools.partial(play, seed=options["seed"] ^ 1)))


def after_training(
    policy: Policy, env: Env, *, episodes: int, seed: int, progress: bool, info_keys: Sequence[str] = ()
) -> Evaluation:
    """The evaluation that ends a command. Without a time limit, a good policy might play for hours."""
    seconds = math.inf if env._has_time_limit() else _SECONDS_WITHOUT_A_LIMIT
    return evaluate(policy, env, episodes=episodes, seed=seed, progress=progress, seconds=seconds, info_keys=info_keys)


def evaluate(
    policy: Policy,
    env: Env,
    *,
    episodes: int,
    seed: int,
    progress: bool = True,
    seconds: float = math.inf,
    info_keys: Sequence[str] = (),
) -> Evaluation:
    """The clock starts after the first steps, which leaves compilation out."""
    logger, began, reported = logging.getLogger("jaxrl"), math.inf, math.inf

    def watch(ended: int, steps: int) -> bool:
        nonlocal began, reported
        now = time.monotonic()
        began, reported = min(began, now), min(reported, now)
        if now - began >= seconds:
            logger.warning(
                f"stopped evaluating after {seconds:.0f} s, as the task has no time limit; set --max-episode-steps."
            )
            return True
        if progress and now - reported >= _SECONDS_BETWEEN_REPORTS:
            logger.info(
                f"evaluating: {ended} of {episodes} episodes have ended; the longest running has {steps:,} steps."
            )
            reported = now
        return False

    return watched_evaluation(policy, env, episodes=episodes, seed=seed, info_keys=info_keys, watch=watch)


def info_text(score: Evaluation, keys: Sequence[str]) -> str:
    """To follow a mean return."""
    parts = [
        f"success rate {mean:.0%}"
        if name == info.SUCCESS_RATE
        else f"{printable(name.removeprefix('info/'))} {mean:.4g}"
        for name, mean in info_means(score, keys).items()
    ]
    return f" ({', '.join(parts)})" if parts else ""
