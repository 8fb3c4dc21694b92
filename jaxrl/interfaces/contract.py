"""Holding an agent to the protocols, where it enters the library."""

from jaxrl.interfaces.protocols import Agent, HasReplay, MetaAgent, PlaysGames, TrainsOffline, WarmsUp
from jaxrl.spaces import Spec, games


def check_online(agent: object) -> None:
    if isinstance(agent, type) or not isinstance(agent, Agent | MetaAgent | TrainsOffline):
        advice = _what_it_lacks(agent, Agent, MetaAgent)
        raise TypeError(f"agent must be an instance, such as jaxrl.PPO(), but is {agent!r}{advice}.")
    if not isinstance(agent, Agent | MetaAgent):
        raise TypeError(
            f"{type(agent).__name__} learns from recorded episodes; use train_offline, or jaxrl train-offline."
        )
    if not isinstance(agent, MetaAgent) and not _missing(agent, MetaAgent) - {"rollouts"}:
        raise TypeError(f"{type(agent).__name__} has iterate, so it needs rollouts too; see agents.MetaAgent.")


def check_offline(agent: object) -> None:
    if isinstance(agent, type) or not isinstance(agent, HasReplay | TrainsOffline):
        advice = _what_it_lacks(agent, HasReplay) if isinstance(agent, WarmsUp) else ""
        raise TypeError(
            f"agent must be jaxrl.BC(), jaxrl.MARWIL() or an off-policy agent, but is {agent!r:.60}{advice}."
        )


def check_players(agent: object, spec: Spec) -> None:
    name, is_game = type(agent).__name__, games.is_game(spec.observation_space)
    if is_game and not isinstance(agent, PlaysGames):
        raise ValueError(f"{name} cannot play a game in which two players take turns; use SelfPlayPPO or AlphaZero.")
    if not is_game and isinstance(agent, PlaysGames):
        raise ValueError(
            f"{name} needs a game in which two players take turns, such as TicTacToe-v0, but this task does not "
            f"observe a {games.KEY!r} of Discrete(2); use PPO, or MAPPO for a team."
        )


def uses_search(agent: object) -> bool:
    return isinstance(agent, PlaysGames) and agent.uses_search


def warmup_steps(agent: object) -> int:
    return agent.warmup_steps if isinstance(agent, WarmsUp) else 0


def _missing(agent: object, protocol: type) -> set[str]:
    return {name for name in dir(protocol) if not name.startswith("_")} - set(dir(agent))


def _what_it_lacks(agent: object, *protocols: type) -> str:
    """For the protocol that it comes nearest to, if it has most of that."""
    nearest = min(protocols, key=lambda protocol: len(_missing(agent, protocol)))
    missing = _missing(agent, nearest)
    if not 0 < 2 * len(missing) <= len(_missing(None, nearest)):
        return ""
    return f"; to be an agents.{nearest.__name__}, it lacks {', '.join(sorted(missing))}"
