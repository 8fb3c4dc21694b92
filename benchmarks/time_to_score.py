"""The seconds from a new process to a policy that reaches a score, for jaxrl and for the Zoo's recipes.

The clock stops during evaluations. A recipe of the peers' drops out once it is well behind the best of them.
"""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys
import time
from statistics import mean, median

from recipes import RECIPES, SCORES

EPISODES = 10
BEHIND = 1.3


class Judge:
    """Called often with a policy. It evaluates each time that the run has grown by 7%, and ends the process."""

    def __init__(self, task, started, limit):
        self.task, self.started, self.limit, self.due = task, started, limit, 0.0

    def __call__(self, get_policy, steps):
        now = time.time()
        if (seconds := now - self.started) < self.due:
            return
        if seconds > self.limit or self.is_good(get_policy()):
            print(json.dumps({"seconds": math.inf if seconds > self.limit else seconds, "steps": steps}))
            sys.exit()
        self.due, self.started = 1.07 * seconds, self.started + time.time() - now

    def is_good(self, policy):
        """It gives up as soon as the mean is under half the score."""
        env, returns = importlib.import_module("gymnasium").make(self.task), []
        for episode in range(EPISODES):
            obs, total, is_over = env.reset(seed=1000 + episode)[0], 0.0, False
            while not is_over:
                obs, reward, terminated, truncated, _ = env.step(policy(obs))
                total, is_over = total + reward, terminated or truncated
            returns.append(total)
            if mean(returns) < SCORES[self.task] / 2:
                return False
        return mean(returns) >= SCORES[self.task]


def race(task, pythons, seeds, limit):
    """Each recipe's runs, for those that stayed in."""
    runs = {name: [] for name in RECIPES[task] if pythons[name.startswith("jaxrl")]}
    for seed in seeds:
        best = math.inf
        for name in runs:
            is_ours = name.startswith("jaxrl")
            most = limit if is_ours or seed != seeds[0] else min(limit, BEHIND * best)
            command = [pythons[is_ours], __file__, "--run", json.dumps([task, name, seed, time.time(), most])]
            variables = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=variables, check=True).stdout
            runs[name].append(run := json.loads(printed.splitlines()[-1]))
            print(f"{task}, {name}, seed {seed}: {run}", file=sys.stderr, flush=True)
            best = best if is_ours else min(best, run["seconds"])
        if seed == seeds[0]:
            runs = {x: runs[x] for x in runs if x.startswith("jaxrl") or runs[x][0]["seconds"] <= BEHIND * best}
    return runs


def run_one(task, name, seed, started, limit):
    RECIPES[task][name](task, seed, Judge(task, started, limit))
    print(json.dumps({"seconds": math.inf, "steps": None}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with python-peers.txt")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=SCORES, default=list(SCORES))
    parser.add_argument("--limit", type=float, default=600, help="the seconds after which a run has failed")
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run:
        return run_one(*given.run)
    print("| Task | Score | Recipe | Seconds | Steps | Over jaxrl's time |\n|---|---|---|---|---|---|")
    for task in given.only:
        runs = race(task, {True: sys.executable, False: given.peers}, given.seeds, given.limit)
        seconds = {name: [run["seconds"] for run in each] for name, each in runs.items()}
        for name, each in seconds.items():
            steps = median(run["steps"] or math.inf for run in runs[name])
            ratio = median(each) / median(next(iter(seconds.values())))
            spread = f"{median(each):.0f} ({min(each):.0f} to {max(each):.0f})"
            print(f"| {task} | {SCORES[task]} | {name} | {spread} | {steps:,.0f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
