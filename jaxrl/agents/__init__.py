"""The algorithms. Each is an immutable pytree of settings that owns no environment and no loop."""

from jaxrl.agents.appo import APPO
from jaxrl.agents.bc import BC
from jaxrl.agents.common.normalizers import update_normalizers
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.train_state import LossContext, UpdateOutput
from jaxrl.agents.dads import DADS
from jaxrl.agents.ddpg import DDPG, TD3
from jaxrl.agents.dqn import DQN
from jaxrl.agents.maddpg import MADDPG
from jaxrl.agents.maml import MAML
from jaxrl.agents.marwil import MARWIL
from jaxrl.agents.memory_ddpg import MemoryDDPG, MemoryDDPGOutput
from jaxrl.agents.ppo import PPO, PPOBatch
from jaxrl.agents.sac import SAC
from jaxrl.agents.skills import SkillPolicy
from jaxrl.agents.team_policy import TeamPolicy
from jaxrl.core.protocols import Agent, Decision, IterateOutput, Policy, TaskFamily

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
    "Agent",
    "Decision",
    "IterateOutput",
    "LossContext",
    "MemoryDDPG",
    "MemoryDDPGOutput",
    "NetworkPolicy",
    "PPOBatch",
    "Policy",
    "SkillPolicy",
    "TaskFamily",
    "TeamPolicy",
    "UpdateOutput",
    "update_normalizers",
]

# Those that `train` runs, and with those of `train_offline` alone, all.
ALGORITHMS = {
    agent.__name__.lower(): agent for agent in (APPO, DADS, DDPG, DQN, MADDPG, MAML, MemoryDDPG, PPO, SAC, TD3)
}
AGENTS = ALGORITHMS | {"bc": BC, "marwil": MARWIL}
