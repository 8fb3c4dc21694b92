"""`jaxrl list`."""

from collections.abc import Sequence

from jaxrl import envs, presets
from jaxrl.agents.common import registry
from jaxrl.cli.parsing import Parser
from jaxrl.envs.registry import BACKENDS
from jaxrl.interfaces.protocols import PlaysGames
from jaxrl.spaces import games


def main(arguments: Sequence[str]) -> int:
    Parser(prog="jaxrl list", description="Show the algorithms, the tasks and the presets.").parse(arguments)
    tuned = presets.available()
    offline = [name for name in registry.known_names() if name not in tuned]
    print(f"Algorithms: {' '.join(tuned)}\nOffline only: {' '.join(offline)}")
    print("\nTasks, with the algorithms that can act in them (* has a preset):")
    for_games = [name for name in tuned if isinstance(registry.look_up(name).make(), PlaysGames)]
    width = max(map(len, envs.tasks()))
    for task in envs.tasks():
        env = envs.make(task)
        able = for_games if games.is_game(env.observation_space) else list(registry.agents_for(env.action_space))
        able = [name for name in tuned if name in able or task in tuned[name]]
        print(f"  {task:<{width}}  {' '.join(name + '*' * (task in tuned[name]) for name in able)}")
    print(f"\nOther tasks come from a --backend: {' '.join(list(BACKENDS)[1:])}. Their presets:")
    for algorithm, tasks in tuned.items():
        if others := [task for task in tasks if task not in envs.tasks()]:
            print(f"  {algorithm}: {' '.join(others)}")
    return 0
