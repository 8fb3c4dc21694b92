# The top-level names. Type checkers read this file, and lazy-loader does when jaxrl is imported.

from . import (
    agents as agents,
    arrays as arrays,
    data as data,
    distributions as distributions,
    envs as envs,
    exploration as exploration,
    losses as losses,
    networks as networks,
    normalize as normalize,
    parallel as parallel,
    presets as presets,
    replay as replay,
    returns as returns,
    rewards as rewards,
    schedules as schedules,
    spaces as spaces,
    stats as stats,
    targets as targets,
    training as training,
    transforms as transforms,
    types as types,
)
from .agents import (
    APPO as APPO,
    BC as BC,
    C51 as C51,
    DADS as DADS,
    DDPG as DDPG,
    DQN as DQN,
    IPPO as IPPO,
    IQL as IQL,
    IQN as IQN,
    MADDPG as MADDPG,
    MAML as MAML,
    MAPPO as MAPPO,
    MARWIL as MARWIL,
    PPO as PPO,
    PQN as PQN,
    QRDQN as QRDQN,
    REDQ as REDQ,
    SAC as SAC,
    TD3 as TD3,
    TD3BC as TD3BC,
    TQC as TQC,
    XQC as XQC,
    CrossQ as CrossQ,
    DAgger as DAgger,
    DroQ as DroQ,
    MemoryDDPG as MemoryDDPG,
    PPOLagrangian as PPOLagrangian,
    Rainbow as Rainbow,
)
from .core.record import Record as Record, static as static
from .core.rollout import Rollout as Rollout
from .envs import make as make
from .spaces import Spec as Spec
from .system.cpu import configure_cpu as configure_cpu
from .training import (
    Init as Init,
    StopTraining as StopTraining,
    TrainingError as TrainingError,
    adapt as adapt,
    evaluate as evaluate,
    evaluate_offline as evaluate_offline,
    export as export,
    last_interrupted as last_interrupted,
    load as load,
    load_policy as load_policy,
    plot as plot,
    plot_skills as plot_skills,
    record_video as record_video,
    run as run,
    start as start,
    sweep as sweep,
    train as train,
    train_offline as train_offline,
    tune as tune,
)
from .training.experiments.compare import compare as compare

__version__: str
