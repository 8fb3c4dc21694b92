"""The algorithms, and the parts that they are made of. Each is an immutable pytree of hyperparameters.

An algorithm's file imports only public names, so a copy of it works outside the package.
"""

from jaxrl.agents import checks, rules
from jaxrl.agents.common.actor_critic import ActorCriticAgent, ActorCriticLearner, mask_padding, standardize
from jaxrl.agents.common.base import BaseAgent
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.hyperparameters import setting, standard
from jaxrl.agents.common.learner import AgentState, Learner, Normalizers, update_normalizers
from jaxrl.agents.common.off_policy import OffPolicyAgent, ReplayState
from jaxrl.agents.common.outputs import ExtraLoss, LossContext, UpdateOutput, merge_metrics
from jaxrl.agents.common.parameter_noise import PerturbedPolicy
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.registry import register
from jaxrl.agents.common.train_state import Minimized, Optimizer, TrainState, l2_penalty
from jaxrl.core.protocols import (
    Agent,
    DataParallel,
    Decision,
    HasReplay,
    IterateOutput,
    MetaAgent,
    Policy,
    TaskFamily,
    TrainedPolicy,
    TrainsOffline,
    Updatable,
)
from jaxrl.networks.model import Model

# isort: split
from jaxrl.agents.appo import APPO
from jaxrl.agents.bc import BC
from jaxrl.agents.dads import DADS
from jaxrl.agents.ddpg import DDPG, TD3
from jaxrl.agents.dqn import DQN
from jaxrl.agents.maddpg import MADDPG
from jaxrl.agents.maml import MAML
from jaxrl.agents.marwil import MARWIL
from jaxrl.agents.memory_ddpg import MemoryDDPG
from jaxrl.agents.memory_states import MemoryDDPGOutput
from jaxrl.agents.ppo import PPO, PPOBatch
from jaxrl.agents.sac import SAC
from jaxrl.agents.skills import SkillPolicy
from jaxrl.agents.team_policy import TeamPolicy

__all__ = [
    "APPO",
    "BC",
    "DADS",
    "DDPG",
    "DQN",
    "MADDPG",
    "MAML",
    "MARWIL",
    "PPO",
    "SAC",
    "TD3",
    "ActorCriticAgent",
    "ActorCriticLearner",
    "Agent",
    "AgentState",
    "BaseAgent",
    "Batch",
    "DataParallel",
    "Decision",
    "ExtraLoss",
    "HasReplay",
    "IterateOutput",
    "Learner",
    "LossContext",
    "MemoryDDPG",
    "MemoryDDPGOutput",
    "MetaAgent",
    "Minimized",
    "Model",
    "NetworkPolicy",
    "Normalizers",
    "OffPolicyAgent",
    "Optimizer",
    "PPOBatch",
    "PerturbedPolicy",
    "Policy",
    "ReplayState",
    "SkillPolicy",
    "TaskFamily",
    "TeamPolicy",
    "TrainState",
    "TrainedPolicy",
    "TrainsOffline",
    "Updatable",
    "UpdateOutput",
    "checks",
    "l2_penalty",
    "mask_padding",
    "merge_metrics",
    "register",
    "rules",
    "setting",
    "standard",
    "standardize",
    "update_normalizers",
]

BUILT_IN = (APPO, DADS, DDPG, DQN, MADDPG, MAML, MemoryDDPG, PPO, SAC, TD3, BC, MARWIL)
for _agent in BUILT_IN:
    register(_agent)
