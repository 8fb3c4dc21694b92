"""Score default settings on varied tasks, where random play is 0 and the best known result is 1.

Each run adds a line to the results file, and is not repeated. The table is of all that the file holds.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import numpy as np
from scoring import row, summary
from tasks import TASKS

import jaxrl
from jaxrl.evaluation.stats import interquartile_mean

AGENTS = ("ppo", "dqn", "sac", "td3")
PPO_ENVS = 8  # The others have one, and so an update for each step.


def environment(name, agent, num_envs):
    if (factory := TASKS[name].factory) is None:
        return jaxrl.make(name, num_envs=num_envs)
    return jaxrl.envs.from_gymnasium(functools.partial(factory, agent), num_envs=num_envs)


def with_jaxrl(name, agent, seed):
    task, env = TASKS[name], environment(name, agent, PPO_ENVS if agent == "ppo" else 1)
    learner = getattr(jaxrl, agent.upper())(**task.settings)
    return jaxrl.train(learner, env, steps=task.steps[agent], seed=seed, progress=False).policy


def with_sb3(name, agent, seed):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    task = TASKS[name]
    env = make_vec_env(functools.partial(task.factory, agent), PPO_ENVS if agent == "ppo" else 1, seed=seed)
    model = getattr(stable_baselines3, agent.upper())("MlpPolicy", env, seed=seed, device="cpu")
    model.learn(task.steps[agent])
    return lambda obs: model.predict(np.asarray(obs), deterministic=True)[0]


LIBRARIES = {"jaxrl": with_jaxrl, "sb3": with_sb3}


def mean_return(policy, name, agent):
    """All policies meet the same episodes. `None` is random play."""
    episodes = TASKS[name].episodes
    env = environment(name, agent, min(episodes, 16))
    if policy is None:
        return float(np.mean(jaxrl.data.record(None, env, episodes=episodes, seed=1000).returns))
    return float(jaxrl.evaluate(policy, env, episodes=episodes, seed=1000).mean_return)


def run(library, name, agent, seed):
    task, began = TASKS[name], time.process_time()
    policy = LIBRARIES[library](name, agent, seed)
    seconds, best = time.process_time() - began, task.best
    if task.heuristic:
        best = mean_return(functools.partial(task.heuristic, agent), name, agent)
    returns = {"return": mean_return(policy, name, agent), "random": mean_return(None, name, agent), "best": best}
    return {"library": library, "task": name, "agent": agent, "seed": seed, "seconds": seconds} | returns


def score(run):
    return (run["return"] - run["random"]) / (run["best"] - run["random"])


def report(runs):
    row("Task", "Agent", "Steps", "Library", "Seeds", "Return", "Score", "Cost over the heuristic's", "CPU seconds")
    held_out = {library: [] for library in LIBRARIES}
    for name, task in TASKS.items():
        for agent, library in ((agent, library) for agent in task.steps for library in LIBRARIES):
            if own := [run for run in runs if (run["task"], run["agent"], run["library"]) == (name, agent, library)]:
                returns, scores = [run["return"] for run in own], [score(run) for run in own]
                costs = summary([run["return"] / run["best"] for run in own], 3) if task.heuristic else ""
                seconds = f"{np.median([run['seconds'] for run in own]):.0f}"
                cells = len(own), summary(returns, 1), f"{np.median(scores):.2f}", costs, seconds
                row(name, agent.upper(), f"{task.steps[agent]:,}", library, *cells)
                held_out[library] += [np.median(scores)] * task.is_held_out
    for library, scores in held_out.items():
        if scores:
            iqm = interquartile_mean(np.array(scores))
            print(f"{library}: the interquartile mean of {len(scores)} held-out medians is {iqm:.3f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--seeds", nargs="*", type=int, default=range(3), help="Tune on those from 100 up.")
    parser.add_argument("--results", type=Path, default=Path("defaults.jsonl"))
    given = parser.parse_args()
    given.results.touch()

    def finished():
        return [json.loads(line) for line in given.results.read_text().splitlines()]

    pairs = [(name, agent) for name in given.tasks for agent in TASKS[name].steps if agent in given.agents]
    for job in [(library, *pair, seed) for seed in given.seeds for pair in pairs for library in given.libraries]:
        is_done = job in [(run["library"], run["task"], run["agent"], run["seed"]) for run in finished()]
        if not is_done and (job[0] == "jaxrl" or TASKS[job[1]].is_held_out):
            line = json.dumps(run(*job))
            with given.results.open("a") as file:
                print(line, file=file)
    report(finished())


if __name__ == "__main__":
    main()
