"""How time per step and peak memory grow with the buffer, the environments and the length of a run.

Each case has a process of its own, and is timed as the best of three runs, or one long one, after compiling. The start,
which fills the buffer with zeros and does the warm-up, is timed apart.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import jax
from contestants.with_jaxrl import agent_for, prepare_replay
from scoring import row
from workloads import WORKLOADS

import jaxrl


def measure(name, changes, prioritized):
    """Seconds per environment step, the state's bytes, the peak's, and the seconds of the start."""
    workload = WORKLOADS[name] | changes
    agent, env = agent_for(workload), jaxrl.make(workload["task"], num_envs=workload["num_envs"])
    agent = agent.replace(sampler=jaxrl.replay.Prioritized()) if prioritized else agent
    run = jaxrl.train(agent, env, steps=getattr(agent, "warmup_steps", 0) + 100, progress=False)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(run.state))
    del run

    def timed():
        began, rows = time.perf_counter(), []
        note = [lambda report: rows.append((time.perf_counter(), report.step))]
        jaxrl.train(
            agent, env, steps=workload["steps"], log_every=workload["steps"] // 20, callbacks=note, progress=False
        )
        (first, first_step), (last, last_step) = rows[0], rows[-1]
        per_step = (last - first) / (last_step - first_step)
        return per_step, max(first - began - per_step * (first_step - getattr(agent, "warmup_steps", 0)), 0)

    times, starts = zip(*(timed() for _ in range(3 if workload["steps"] < 10**6 else 1)), strict=True)
    return min(times), size, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, min(starts)


def full_replay(capacity):
    """The same for a round of the replay workload, whose buffer is full, so that reads miss the cache."""
    workload = WORKLOADS["replay"] | {"capacity": capacity, "steps": 5_000}
    run, times = prepare_replay(workload)[0], []
    for seed in range(4):
        began = time.perf_counter()
        run(seed)
        times.append((time.perf_counter() - began) / workload["steps"])
    size = sum(array.nbytes for array in jax.live_arrays())
    return min(times), size, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


DQN, PPO = {"steps": 40_000, "buffer_size": 10**6}, {"steps": 102_400}
ALONE = DQN | {"steps": 6_000, "num_envs": 1}
CASES = [
    ("dqn", "buffer_size", "dqn", DQN, False),
    ("dqn, one environment", "buffer_size", "dqn", ALONE, False),
    ("dqn, one environment, prioritised", "buffer_size", "dqn", ALONE, True),
    ("ppo-small", "num_envs", "ppo-small", PPO, False),
    ("ppo-small", "steps", "ppo-small", PPO, False),
]


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(label, setting, value, before, after):
    def pair(index, scale, digits):
        return " → ".join(f"{side[index] / scale:,.{digits}f}" for side in (before, after))

    growth = f"{after[0] / before[0]:.2f}"
    start = pair(3, 1, 2) if len(before) > 3 else ""
    row(label, f"`{setting}` from {value:,}", pair(0, 1e-6, 1), growth, start, pair(1, 1e6, 1), pair(2, 1e6, 0))


def main():
    row("Workload", "Ten times the", "µs per step", "Ratio", "Start, s", "State, MB", "Peak, MB")
    for label, setting, name, changes, prioritized in CASES:
        value = (WORKLOADS[name] | changes)[setting]
        sides = (alone(measure, name, changes | {setting: factor * value}, prioritized) for factor in (1, 10))
        report(label, setting, value, *sides)
    report("replay", "capacity", 2**20, alone(full_replay, 2**20), alone(full_replay, 10 * 2**20))


if __name__ == "__main__":
    main()
