"""Running agents: the pure loop, and the experiments built on it."""

from jaxrl.analysis.evaluation import Evaluation, evaluate
from jaxrl.analysis.export import export
from jaxrl.analysis.maml_adapt import adapt
from jaxrl.analysis.skill_plot import plot_skills
from jaxrl.analysis.video import record_video
from jaxrl.loop.divergence import TrainingError
from jaxrl.loop.online import run, start
from jaxrl.loop.state import RunState
from jaxrl.training.comparison_results import Comparison
from jaxrl.training.interruption import last_interrupted
from jaxrl.training.loading import load, load_policy
from jaxrl.training.loggers import Logger, MLflow, TensorBoard, WeightsAndBiases
from jaxrl.training.offline import train_offline
from jaxrl.training.online import train
from jaxrl.training.plotting import plot
from jaxrl.training.results import Report, Result, StopTraining
from jaxrl.training.sweep_results import SweepResult
from jaxrl.training.sweeps import sweep
from jaxrl.training.tune_results import TuneResult
from jaxrl.training.tuning import tune
from jaxrl.training.warm_start.options import Init
from jaxrl.training.warm_start.report import InitReport

__all__ = [
    "Comparison",
    "Evaluation",
    "Init",
    "InitReport",
    "Logger",
    "MLflow",
    "Report",
    "Result",
    "RunState",
    "StopTraining",
    "SweepResult",
    "TensorBoard",
    "TrainingError",
    "TuneResult",
    "WeightsAndBiases",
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
    "tune",
]
