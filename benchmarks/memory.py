"""Train the presets for the tasks that need memory, over five seeds. The exit status is 1 if a target is missed."""

import numpy as np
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
    row(
        "The same, with the writer untrained",
        summary(preset_scores("memoryddpg", "HighLow-v0", writer_learning_rate=0)[1], 2),
    )
    if not np.median(whole) >= 0.9:
        yield "MemoryDDPG on HighLow-v0"


def windows():
    row("Window", "With saved gradients", "Without")
    for length in (5, 10, 15):
        each = (
            preset_scores("memoryddpg", "HighLow-v0", sequence_length=length, saved_gradients=on)
            for on in (True, False)
        )
        row(length, *(summary(scores, 2) for _, scores in each))
    return []


if __name__ == "__main__":
    main(__doc__, {"velocities": velocities, "high-low": high_low, "windows": windows})
