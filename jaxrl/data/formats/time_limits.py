"""Telling time limits from endings, in files that have one flag for both."""

import numpy as np

from jaxrl.data.formats.reading import Options

_ROUND = 50  # People choose limits such as 200 and 1,000. A task's own endings do not pile up there.


def time_limit(
    lengths: np.ndarray, is_flagged: np.ndarray, options: Options, *, shows_resets: bool = True
) -> int | None:
    """The limit that was given, or that the episodes plainly end at; `None` if nothing suggests one.

    Args:
        lengths: [episodes]
        is_flagged: [episodes] whether it ends with the flag.
        shows_resets: Whether a reset would have left a trace even without the flag.
    """
    greatest = int(lengths.max(initial=0))
    if options.limit is not None:
        if shows_resets and greatest > options.limit:
            raise ValueError(f"an episode has {greatest} steps, so max_episode_steps cannot be {options.limit}.")
        return options.limit
    ended, counts = np.unique(lengths[is_flagged], return_counts=True)
    is_tied = counts.size > 0 and counts[-1] > 1
    if is_tied and ended[-1] == greatest and greatest % _ROUND == 0 and counts[-1] > counts[:-1].max(initial=0):
        return greatest
    if not shows_resets:
        raise ValueError(
            "it has no timeouts and no next_observations, so episodes that met a time limit would be joined to the "
            f"next; pass max_episode_steps=, or {lengths.sum() + 1} if the task has no limit."
        )
    if is_tied:
        raise ValueError(
            f"it does not tell time limits from endings, and {counts[-1]} episodes end at step {ended[-1]}; pass "
            f"max_episode_steps={ended[-1]} if that is the limit, or {greatest + 1} if they are endings."
        )
    return None
