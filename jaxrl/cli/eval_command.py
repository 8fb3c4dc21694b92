"""`jaxrl eval`."""

import json
import os
from collections.abc import Sequence

from jaxrl import training
from jaxrl.agents.common import config_text
from jaxrl.cli import evaluating
from jaxrl.cli.parsing import Parser, fixed_path
from jaxrl.envs.registry import Env, make
from jaxrl.storage import run_config
from jaxrl.storage.run_folder import RunFolder


def main(arguments: Sequence[str]) -> int:
    parser = Parser(prog="jaxrl eval", description="Evaluate the greedy policy of a saved run.")
    parser.add_argument("folder", metavar="DIR", type=fixed_path)
    parser.add_argument("--episodes", default="100", metavar="N", help="[100]")
    parser.add_argument("--seed", default="0", metavar="S", help="[0]")
    parser.add_argument("--best", action="store_true", help="Take the policy that did best in evaluation.")
    parser.add_argument("--task", help="In place of the run's own. An id with a colon must be given again.")
    parser.add_argument("--backend", help="In place of the run's own.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with every episode's return.")
    parser.add_argument(
        "--video", metavar="FILE", type=fixed_path, help="Also record an episode, as .gif, .mp4 or .webm."
    )
    given = parser.parse(arguments)

    env = _environment(given["folder"], given["task"], given["backend"])
    policy, seed = training.load_policy(given["folder"], best=given["best"]), config_text.read("seed", given["seed"])
    if given["video"]:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame looks for a screen.
        training.record_video(policy, env, given["video"], seed=seed)
    score = evaluating.evaluate(policy, env, episodes=config_text.read("episodes", given["episodes"]), seed=seed)

    if given["json"]:
        summary = {"mean_return": score.mean_return, "std_return": score.returns.std(), "episodes": len(score.returns)}
        print(json.dumps(summary | {"returns": score.returns.tolist(), "lengths": score.lengths.tolist()}))
    else:
        print(f"mean return {score.mean_return:.1f} ± {score.returns.std():.1f} over {len(score.returns)} episodes.")
    return 0


def _environment(folder: str, task: str | None, backend: str | None) -> Env:
    saved = RunFolder(folder).settings()
    if task not in (None, saved.get("task")):
        return make(str(task), backend=backend, num_envs=saved["num_envs"], **run_config.observing(saved))
    if "offline" in saved["record"] and saved["record"]["environment"] is None:
        raise ValueError(f"{folder} was trained on recorded data, with no environment; give --task.")
    # A name that the user has typed again may import a module.
    if not run_config.can_make(saved | {"task": ""} if task else saved):
        raise ValueError(f"{folder} was trained on your own environment, or an id that imports a module; give --task.")
    return run_config.make(saved | {"backend": backend} if backend else saved)
