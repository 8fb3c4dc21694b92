"""How well SelfPlayPPO and AlphaZero play three of Pgx's games: python benchmarks/games.py [GAME ...] [--seeds 0 1 2]

The solvers here have their own rules, and share nothing with the environments that the agents train on.
"""

import argparse
import ast
import functools
import itertools
import time

import numpy as np

import jaxrl

BET, PASS = 0, 1
TURNS = ((), (PASS,), (BET,), (PASS, BET))
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def kuhn_value(bets):
    """The first player's expected winnings, where `bets[card, moves so far]` is the probability of a bet."""

    def value(cards, moves):
        if moves in TURNS:
            bet = bets[cards[len(moves) % 2], moves]
            return bet * value(cards, (*moves, BET)) + (1 - bet) * value(cards, (*moves, PASS))
        if moves[-2:] == (BET, PASS):
            return 1 if len(moves) == 2 else -1
        return (2 if BET in moves else 1) * (1 if cards[0] > cards[1] else -1)

    return np.mean([value(cards, ()) for cards in itertools.permutations(range(3), 2)])


def kuhn_exploitability(bets):
    """Half the NashConv: what a best response wins in a game, over both seats. It tries all 64 pure strategies."""

    def responses(player):
        own = [(card, moves) for card in range(3) for moves in TURNS if len(moves) % 2 == player]
        return [kuhn_value(bets | dict(zip(own, pure, strict=True))) for pure in itertools.product((0, 1), repeat=6)]

    return (max(responses(0)) - min(responses(1))) / 2


def kuhn_strategy(policy):
    """Pgx observes the card, and whether the player and the other have bet."""
    turns = list(itertools.product(range(3), TURNS))
    seen = np.array([np.isin(range(7), (card, 3, 5 + (BET in moves))) for card, moves in turns])
    seats = np.array([len(moves) == 1 for _, moves in turns])
    probs = policy.output({"obs": seen, "is_second": seats, "action_mask": np.ones((len(turns), 2), bool)}).probs()
    return dict(zip(turns, np.asarray(probs[:, BET], float), strict=True))


def tic_tac_toe_lines(policy):
    """The policy's wins, draws and losses over every line of play of its opponent, in both seats."""

    @functools.cache
    def count(mover, other, is_ours):
        if any(set(line) <= other for line in LINES):
            return np.array([0, 0, 1] if is_ours else [1, 0, 0])
        if not (free := set(range(9)) - mover - other):
            return np.array([0, 1, 0])
        if is_ours:
            planes = np.stack([np.isin(range(9), list(marks)) for marks in (mover, other)], axis=-1)
            free &= {int(policy({"obs": planes.reshape(3, 3, 2), "action_mask": ~planes.any(-1)}))}
            assert free, "the policy chose a cell that is taken"
        return sum(count(other, mover | {cell}, not is_ours) for cell in free)

    return tuple(sum(count(frozenset(), frozenset(), begins) for begins in (True, False)).tolist())


def score_kuhn(result, seed):
    bets = kuhn_strategy(result.policy)
    return f"exploitability {kuhn_exploitability(bets):.4f}, first player's value {kuhn_value(bets):.4f}"


def score_tic_tac_toe(result, seed):
    return "without search, {} lines won, {} drawn, {} lost".format(*tic_tac_toe_lines(result.policy))


def score_connect_four(result, seed):
    policies = {"without search": result.policy, "with search": result.agent.search_policy(result.state.learner)}
    matches = {name: jaxrl.play_match(x, None, result.env, games=2000, seed=seed) for name, x in policies.items()}
    return "; ".join(f"{name} {x}, wins in {np.round(x.interval('wins'), 4)}" for name, x in matches.items())


RUNS = {
    "kuhn_poker": (jaxrl.SelfPlayPPO, 2_000_000, score_kuhn),
    "tic_tac_toe": (jaxrl.AlphaZero, 500_000, score_tic_tac_toe),
    "connect_four": (jaxrl.AlphaZero, 2_500_000, score_connect_four),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(RUNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", type=ast.literal_eval, default={}, help="Settings, as in \"{'reference_coef': 0}\".")
    given = parser.parse_args()
    for game, seed in itertools.product(given.games, given.seeds):
        (kind, steps, score), began, used = RUNS[game], time.perf_counter(), time.process_time()
        env = jaxrl.make(game, backend="pgx", num_envs=32)
        result = jaxrl.train(kind(**given.set), env, steps=given.steps or steps, seed=seed, progress=False)
        cost = (
            f"{result.steps:,} steps in {time.perf_counter() - began:.0f} s ({time.process_time() - used:.0f} s of CPU)"
        )
        print(f"{game}, seed {seed}, {cost}: {score(result, seed)}", flush=True)
