"""Environments: the built-in tasks, and the way in for your own."""

from jaxrl.envs import wrappers
from jaxrl.envs.adapters.brax import from_brax
from jaxrl.envs.adapters.gymnasium import from_gymnasium
from jaxrl.envs.adapters.gymnax import from_gymnax
from jaxrl.envs.adapters.jumanji import from_jumanji
from jaxrl.envs.adapters.pettingzoo import from_pettingzoo
from jaxrl.envs.adapters.pgx import from_pgx
from jaxrl.envs.builtin.acrobot import Acrobot
from jaxrl.envs.builtin.bit_flip import BitFlip
from jaxrl.envs.builtin.cartpole import CartPole, CartPoleNoVel
from jaxrl.envs.builtin.chain import Chain
from jaxrl.envs.builtin.gridworld import GridWorld
from jaxrl.envs.builtin.high_low import HighLow
from jaxrl.envs.builtin.mountain_car import MountainCar, MountainCarContinuous
from jaxrl.envs.builtin.pendulum import Pendulum, PendulumNoVel
from jaxrl.envs.builtin.point_goal import PointGoal
from jaxrl.envs.builtin.point_mass import PointMass
from jaxrl.envs.builtin.spread import Spread
from jaxrl.envs.builtin.tic_tac_toe import TicTacToe
from jaxrl.envs.collecting import Collector
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.masking import ObserveActionMask
from jaxrl.envs.registry import make, tasks
from jaxrl.envs.vector import EpisodeState, JaxEnv, from_jax
from jaxrl.interfaces.protocols import Environment, Step
from jaxrl.spaces import StackedBox

__all__ = [
    "Acrobot",
    "BitFlip",
    "CartPole",
    "CartPoleNoVel",
    "Chain",
    "Collector",
    "Environment",
    "EpisodeState",
    "GridWorld",
    "HighLow",
    "JaxEnv",
    "MountainCar",
    "MountainCarContinuous",
    "ObserveActionMask",
    "Pendulum",
    "PendulumNoVel",
    "PointGoal",
    "PointMass",
    "PythonEnv",
    "Spread",
    "StackedBox",
    "Step",
    "TicTacToe",
    "from_brax",
    "from_gymnasium",
    "from_gymnax",
    "from_jax",
    "from_jumanji",
    "from_pettingzoo",
    "from_pgx",
    "make",
    "tasks",
    "wrappers",
]
