"""The tasks on which default settings are scored. Defaults are chosen on the first eight, and never on the rest."""

import dataclasses
from collections.abc import Callable

import gymnasium
import numpy as np
from simulators import hvac, inventory, scheduling

CONTINUOUS = ("sac", "td3")


@dataclasses.dataclass(frozen=True)
class Task:
    """`steps` are by agent, and `best` is the best known return. Where there is a heuristic, that sets it instead."""

    factory: Callable[[str], gymnasium.Env] | None
    steps: dict[str, int]
    best: float | None = None
    heuristic: Callable | None = None
    settings: dict = dataclasses.field(default_factory=dict)
    episodes: int = 100
    is_held_out: bool = False


def named(name):
    return lambda agent: gymnasium.make(name)


def minatar(game):
    def make(agent):
        import minatar.gym

        return minatar.gym.BaseEnv(game, use_minimal_action_set=True)

    return make


def lander(agent):
    return gymnasium.make("LunarLander-v3", continuous=agent in CONTINUOUS)


def shop(agent):
    return inventory.FlatInventory() if agent == "dqn" else inventory.Inventory()


def base_stock(agent, obs):
    orders = inventory.heuristic(obs)
    return int(orders @ [11, 1]) if agent == "dqn" else orders


def thermostat(agent, obs):
    return hvac.heuristic(obs)


def spring(agent, obs):
    position, velocity, goal = obs
    return np.clip([2 * (goal - position) - 3 * velocity], -1, 1)


def continuous(ppo, others):
    return {"ppo": ppo} | dict.fromkeys(CONTINUOUS, others)


# Without a factory, a task is built in.
TASKS = {
    "CartPole-v1": Task(None, {"ppo": 150_000, "dqn": 40_000}, 500),
    "Pendulum-v1": Task(None, continuous(150_000, 8_000), -151),
    "PointMass-v0": Task(None, continuous(150_000, 10_000), heuristic=spring),
    "HVAC": Task(lambda agent: hvac.HVAC(), continuous(500_000, 50_000), heuristic=thermostat, episodes=400),
    "Inventory": Task(shop, {"ppo": 500_000, "dqn": 100_000}, heuristic=base_stock, episodes=400),
    "Scheduling": Task(
        lambda agent: scheduling.Scheduling(),
        {"ppo": 500_000, "dqn": 100_000},
        heuristic=lambda agent, obs: scheduling.heuristic(obs),
        settings={"sets": ("jobs",), "choose_from": "jobs"},
        episodes=400,
    ),
    "Hopper-v5": Task(named("Hopper-v5"), continuous(500_000, 50_000), 3501, episodes=16),
    "MinAtar/Breakout": Task(minatar("breakout"), {"ppo": 500_000, "dqn": 100_000}, 28, episodes=48),
    "Acrobot-v1": Task(named("Acrobot-v1"), {"ppo": 150_000, "dqn": 50_000}, -73, is_held_out=True),
    "LunarLander-v3": Task(lander, continuous(500_000, 50_000) | {"dqn": 100_000}, 280, episodes=48, is_held_out=True),
    "InvertedDoublePendulum-v5": Task(
        named("InvertedDoublePendulum-v5"), continuous(500_000, 30_000), 9360, episodes=16, is_held_out=True
    ),
    "MinAtar/Freeway": Task(minatar("freeway"), {"ppo": 500_000, "dqn": 100_000}, 58, episodes=8, is_held_out=True),
}
