"""Score PPOLagrangian and DAgger, at their defaults, against the simulators' heuristics on the same 400 episodes."""

import argparse
import time

import gymnasium
import numpy as np
from scoring import row
from simulators import hvac, scheduling

import jaxrl


class StepDiscomfort(gymnasium.Wrapper):
    """`info["cost"]` is the step's own discomfort, where the simulator gives the day's so far."""

    def step(self, action):
        before = self.unwrapped.discomfort
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": info["discomfort"] - before}


def play(policy, factory, keys=()):
    env = jaxrl.envs.from_gymnasium(factory, num_envs=16)
    return jaxrl.evaluate(policy, env, episodes=400, seed=1000, info_keys=keys)


def train(agent, factory, steps, seed, **options):
    env, began = jaxrl.envs.from_gymnasium(factory, num_envs=8), time.process_time()
    result = jaxrl.train(agent, env, steps=steps, seed=seed, progress=False, **options)
    return result, f"{time.process_time() - began:.0f}"


def building():
    return StepDiscomfort(hvac.HVAC(penalty=0.0))


def bill_and_discomfort(policy):
    played = play(policy, building, ["discomfort"])
    return -played.mean_return, float(np.mean(played.info["discomfort"]))


def heating(seeds, steps=500_000):
    bill, limit = bill_and_discomfort(hvac.heuristic)
    row("Policy", "Seed", "Bill", "Discomfort", "Over the limit", "CPU seconds")
    row("heuristic", "", f"{bill:.0f}", f"{limit:.3f}", "1.00", "")
    for seed in seeds:
        result, seconds = train(agent := jaxrl.PPOLagrangian(cost_limit=limit), building, steps, seed)
        for name, explore in (("greedy", False), ("stochastic", True)):
            bill, discomfort = bill_and_discomfort(agent.policy(result.state.learner, explore=explore))
            row(name, seed, f"{bill:.0f}", f"{discomfort:.3f}", f"{discomfort / limit:.2f}", seconds)


def jobs(seeds, steps=50_000):
    cost = -play(scheduling.heuristic, scheduling.Scheduling).mean_return
    row("Policy", "Seed", "Cost", "Over the heuristic's", "CPU seconds")
    row("heuristic", "", f"{cost:.0f}", "1.000", "")
    agent = jaxrl.DAgger(expert=scheduling.heuristic, sets=("jobs",), choose_from="jobs")
    for seed in seeds:
        result, seconds = train(agent, scheduling.Scheduling, steps, seed)
        own = -play(result.policy, scheduling.Scheduling).mean_return
        row("DAgger", seed, f"{own:.0f}", f"{own / cost:.3f}", seconds)


STUDIES = {"hvac": heating, "scheduling": jobs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3), help="Tune on those from 100 up.")
    given = parser.parse_args()
    for name in given.tasks:
        STUDIES[name](given.seeds)


if __name__ == "__main__":
    main()
