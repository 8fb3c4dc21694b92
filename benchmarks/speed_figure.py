"""Draw docs/speed.png from the speed table in docs/benchmarks.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {
    "host-sac": "SAC, HalfCheetah",
    "host-tqc": "TQC, HalfCheetah",
    "host-droq": "DroQ, HalfCheetah",
    "host-crossq": "CrossQ, HalfCheetah",
    "host-lstm": "PPO with an LSTM, HalfCheetah",
    "host-mujoco": "PPO, HalfCheetah",
    "atari-ppo": "PPO, Pong",
    "atari-dqn": "DQN, Pong",
    "ppo-small": "PPO, compiled CartPole",
    "dqn": "DQN, compiled CartPole",
    "sac": "SAC, compiled Pendulum",
}


def over_peer(text, workload):
    """The peer's name; and the median, least and greatest ratio."""
    found = re.search(rf"^\| {workload} \|.*\| ([\w-]+)[^|]*\| (\S+) \((\S+) to (\S+)\)", text, re.MULTILINE)
    return found[1], [float(number) for number in found.groups()[1:]]


def main():
    text = (DOCS / "benchmarks.md").read_text("utf-8")
    peers, ratios = zip(*(over_peer(text, workload) for workload in LABELS), strict=True)
    median, low, high = np.array(ratios).T
    axes = Figure(figsize=(8, 4), layout="constrained").add_subplot()
    names = [f"{label} (vs {peer})" for label, peer in zip(LABELS.values(), peers, strict=True)]
    bars = axes.barh(names, median, xerr=[median - low, high - median], ecolor="0.3")
    axes.bar_label(bars, [f"{each:.2f}" for each in median], padding=4)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set(xlabel="jaxrl's steps per second over the peer's: median and range", xlim=(0, 1.12 * high.max()))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
