"""Running agents: the pure loop, and the experiments built on it."""

from jaxrl.training.adapting import adapt
from jaxrl.training.evaluation import Evaluation, evaluate
from jaxrl.training.experiment import train
from jaxrl.training.exporting import export
from jaxrl.training.faults import TrainingError
from jaxrl.training.interruption import last_interrupted
from jaxrl.training.loading import load, load_policy
from jaxrl.training.loggers import Logger, TensorBoard
from jaxrl.training.loop import run, start
from jaxrl.training.offline import train_offline
from jaxrl.training.plotting import plot
from jaxrl.training.results import Report, Result, StopTraining
from jaxrl.training.skill_paths import plot_skills
from jaxrl.training.state import RunState
from jaxrl.training.sweep_results import SweepResult
from jaxrl.training.sweeps import sweep
from jaxrl.training.videos import record_video

__all__ = [
    "Evaluation",
    "Logger",
    "Report",
    "Result",
    "RunState",
    "StopTraining",
    "SweepResult",
    "TensorBoard",
    "TrainingError",
    "adapt",
    "evaluate",
    "export",
    "last_interrupted",
    "load",
    "load_policy",
    "plot",
    "plot_skills",
    "record_video",
    "run",
    "start",
    "sweep",
    "train",
    "train_offline",
]
