"""`--init` and its options."""

from jaxrl.agents.settings import config_text
from jaxrl.cli.parsing import Parser, fixed_path
from jaxrl.core.types import Table
from jaxrl.presets import files
from jaxrl.presets.config import settings_of
from jaxrl.storage import sweep_folder
from jaxrl.storage.fingerprint import is_custom
from jaxrl.storage.run_folder import RunFolder
from jaxrl.system.files import absolute
from jaxrl.training import Init
from jaxrl.training.warm_start.source import folder_of

_INIT = "Start from this run's folder, or its best.npz. The settings that shape its networks become the defaults."
_OF_THE_POLICY = (
    "hidden",
    "activation",
    "critic_only",
    "sets",
    "choose_from",
    "dueling",
    "memory",
    "memory_size",
    "feed_action",
    "feed_reward",
    "normalize_observations",
    "scale_free",
)
_OF_THE_LEARNER = ("critics", "shared_network", "shared_encoder", "normalize_rewards")


def add_init(parser: Parser, *, has_replay: bool) -> None:
    parser.add_argument("--init", metavar="DIR", type=fixed_path, help=_INIT)
    if has_replay:
        parser.add_argument("--init-replay", action="store_true", help="Take its replay too.")
    parts: Table = {"action": "extend", "nargs": "+", "default": [], "metavar": "PART"}
    parser.add_argument("--init-skip", **parts, help="Parts to leave fresh, such as critic or optimizer.")
    parser.add_argument("--freeze", **parts, help="With --init, parts to keep as they are, such as actor/mlp.")


def source_from(parser: Parser, given: Table) -> Init | None:
    """Takes the flags out of `given`."""
    path, replay = given.pop("init"), given.pop("init_replay", False)
    skip, freeze = ([part for word in given.pop(name) for part in word.split(",")] for name in ("init_skip", "freeze"))
    if path is None:
        if replay or skip or freeze:
            parser.error("--init-replay, --init-skip and --freeze need --init")
        return None
    if not path:
        parser.error("--init needs a run's folder")
    return Init(path, replay=replay, skip=skip, freeze=freeze)


def init_from(parser: Parser, given: Table) -> Init | None:
    """`source_from`, which also puts in the source's settings that no flag or config file has set."""
    path, init = given["init"], source_from(parser, given)
    if init is None:
        return None
    saved = (_under_way(given["out"]) or folder_of(absolute(path))).config().agent
    algorithm = given["algorithm"].lower()
    free = settings_of(algorithm).keys() - given.keys() - set(files.read(given["config"]) if given["config"] else ())
    for name in _OF_THE_POLICY + _OF_THE_LEARNER if saved.algorithm == algorithm else _OF_THE_POLICY:
        if name in free and name in saved.settings and not is_custom(value := saved.settings[name]):
            given[name] = config_text.write(tuple(value)) if isinstance(value, list) else value
    return init


def _under_way(out: str | None) -> RunFolder | None:
    """The run in this folder, or a sweep's first member, if it has a checkpoint. Its source may have gone."""
    if out is None:
        return None
    if ((folder := absolute(out)) / sweep_folder.SWEEP).exists():
        folder = sweep_folder.members(folder, sweep_folder.read_axes(folder))[0]
    return run if (run := RunFolder(folder)).checkpoint_steps() else None
