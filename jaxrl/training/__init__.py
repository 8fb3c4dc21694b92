"""Running agents: the pure loop, and the experiments built on it."""

from jaxrl.training.evaluation import Evaluation, evaluate
from jaxrl.training.experiment import Report, Result, StopTraining, train
from jaxrl.training.faults import TrainingError
from jaxrl.training.loop import run, start
from jaxrl.training.state import RunState

__all__ = [
    "Evaluation",
    "Report",
    "Result",
    "RunState",
    "StopTraining",
    "TrainingError",
    "evaluate",
    "run",
    "start",
    "train",
]
