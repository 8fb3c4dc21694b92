"""Environments: the built-in tasks, and the way in for your own."""

from jaxrl.core.protocols import Environment, Step
from jaxrl.envs.acrobot import Acrobot
from jaxrl.envs.cartpole import CartPole
from jaxrl.envs.gridworld import GridWorld
from jaxrl.envs.mountain_car import MountainCar, MountainCarContinuous
from jaxrl.envs.pendulum import Pendulum
from jaxrl.envs.registry import make, tasks
from jaxrl.envs.vector import VectorEnv, from_jax

__all__ = [
    "Acrobot",
    "CartPole",
    "Environment",
    "GridWorld",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
    "Step",
    "VectorEnv",
    "from_jax",
    "make",
    "tasks",
]
