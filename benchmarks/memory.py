"""Train the presets for the tasks that need memory, over five seeds. The exit status is 1 if a target is missed."""

import numpy as np
import probes
from scoring import main, preset_scores, row, summary

# For each, the least median with memory, and the most without.
VELOCITIES = [
    ("ppo", "CartPoleNoVel-v1", 450, 100),
    ("dqn", "CartPoleNoVel-v1", 300, 100),
    ("sac", "PendulumNoVel-v1", -300, -600),
]


def velocities():
    row("Task", "Agent", "Steps", "With memory", "Required", "Without")
    for algorithm, task, least, most in VELOCITIES:
        steps, recurrent = preset_scores(algorithm, task)
        _, plain = preset_scores(algorithm, task, memory=None, feed_action=False)
        row(task, algorithm.upper(), f"{steps:,}", summary(recurrent), least, summary(plain))
        if not np.median(recurrent) >= least or not np.median(plain) <= most:
            yield f"{algorithm} on {task}"


def high_low():
    _, whole = preset_scores("memoryddpg", "HighLow-v0")
    row("Windows of 25", summary(whole, 2))
    if not np.median(whole) >= 0.9:
        yield "MemoryDDPG on HighLow-v0"


def distractors():
    """With a buffer this small, a window is drawn often enough for gradients to travel back along its episode."""
    short = {"memory_size": 4, "sequence_length": 4, "buffer_size": 2000}
    changes = {
        "Saved gradients": {},
        "None": {"saved_gradients": False},
        "Frozen writer": {"writer_learning_rate": 0.0},
    }
    scores = [probes.distracted_returns(range(10), **short | each) for each in changes.values()]
    row(*changes)
    row(*(f"{summary(each, 2)}; {np.sum(each > 0.9)} of 10" for each in scores))
    if not np.median(scores[0]) >= 0.9 or max(map(np.median, scores[1:])) > 0.5:
        yield "saved gradients on HighLow with distractors"


if __name__ == "__main__":
    main(__doc__, {"velocities": velocities, "high-low": high_low, "distractors": distractors})
