"""Distances between rewards, against worked numbers and NumPy."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from scipy import optimize

import jaxrl
from jaxrl import data, rewards
from jaxrl.data import Episode, Steps
from jaxrl.rewards import meshes
from tests.helpers import KEY, close, compilations

pytestmark = pytest.mark.xdist_group("rewards")
GAMMA = 0.99
CORNER = np.eye(9)[8]
TO_CORNER = np.add.outer([2, 1, 0], [2, 1, 0]).ravel()


def grid(reward, potential=0 * CORNER):
    return np.broadcast_to((reward - potential)[:, None, None] + GAMMA * potential, (9, 5, 9))


GRIDS = {
    "sparse": grid(CORNER),
    "dense": grid(4 * CORNER - 1, -3.0 * TO_CORNER),
    "penalty": grid(-CORNER),
    "path": grid(np.array([0.0, -1, -1, 0, 0, 0, -1, -1, 4])),
}
EVERY = Steps(**dict(zip(("obs", "actions", "next_obs"), np.indices((9, 5, 9)).reshape(3, -1), strict=True)))


def looked_up(table):
    return lambda steps: jnp.asarray(table)[steps.obs, steps.actions, steps.next_obs]


def pearson(a, b):
    return np.sqrt((1 - np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]) / 2)


@pytest.mark.parametrize(("name", "distance"), [("sparse", 0), ("dense", 0), ("penalty", 1), ("path", 0.160182)])
def test_the_grid_distances(name, distance):
    close(rewards.tabular_epic(GRIDS["sparse"], GRIDS[name], gamma=GAMMA), distance, 1e-6)
    close(rewards.epic(looked_up(GRIDS["sparse"]), looked_up(GRIDS[name]), EVERY, gamma=GAMMA), distance, 1e-5)


RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 9, 5, 9))


def test_weighted_tables_match_repeated_samples_and_the_formula():
    coverage, states, actions = RNG.integers(3, size=A.shape), RNG.integers(1, 4, 9), RNG.integers(1, 4, 5)
    s, a, n = (np.repeat(x.ravel(), coverage.ravel()) for x in np.indices(A.shape))
    drawn = np.array(list(itertools.product(np.repeat(range(5), actions), np.repeat(range(9), states)))).T

    def canonical(table):
        means = table[:, drawn[0], drawn[1]].mean(1)
        return table[s, a, n] + GAMMA * means[n] - means[s] - GAMMA * means[drawn[1]].mean()

    weights = {"coverage": coverage, "state_weights": states, "action_weights": actions}
    close(rewards.tabular_epic(A, A + B, gamma=GAMMA, **weights), pearson(canonical(A), canonical(A + B)))
    samples = Steps(obs=drawn[1], actions=drawn[0], next_obs=drawn[1])
    close(
        rewards.canonical(looked_up(A), Steps(obs=s, actions=a, next_obs=n), gamma=GAMMA, samples=samples), canonical(A)
    )


@pytest.mark.parametrize("gamma", [0.5, 1.0])
def test_shaping_cancels_where_steps_terminate_but_a_bonus_for_one_ending_does_not(gamma):
    steps, plain = EVERY.replace(terminated=EVERY.next_obs > 6), looked_up(A)
    other = rewards.shaped(lambda steps: 3 * plain(steps), lambda obs: 20.0 + obs**2, gamma=gamma)
    assert rewards.epic(plain, other, steps, gamma=gamma) < 1e-4
    assert rewards.epic(plain, lambda steps: plain(steps) + 9 * (steps.next_obs == 8), steps, gamma=gamma) > 0.3


@pytest.mark.parametrize("table", [np.ones((9, 5, 9)), grid(0 * CORNER, 100.0 * TO_CORNER), np.zeros((9, 5, 9))])
def test_a_reward_that_is_constant_but_for_shaping_has_no_distance(table):
    with pytest.raises(ValueError, match=r"b is constant.*undefined"):
        rewards.tabular_epic(A, table, gamma=GAMMA)
    with pytest.raises(ValueError, match="a is constant"):
        rewards.epic(looked_up(table), looked_up(A), EVERY, gamma=GAMMA)
    assert np.isnan(jax.jit(functools.partial(rewards.tabular_epic, gamma=GAMMA))(A, table))


def test_a_shaped_point_mass_reward_is_the_sparse_one_on_every_source_of_steps():
    env = jaxrl.make("PointMass-v0")
    played, drawn = rewards.rollout_steps(None, env, 405, episodes=20), rewards.independent_steps(env.spec, 405)
    modelled, scrambled = rewards.modelled_steps(env.task.dynamics, drawn), rewards.scrambled_steps(played)
    for steps in (played, drawn, modelled, scrambled):
        assert rewards.epic(env.task.sparse_reward, env.task.shaped_reward, steps, gamma=GAMMA) < 0.02
        assert rewards.epic(env.task.sparse_reward, env.task.dense_reward, steps, gamma=GAMMA) > 0.2
    for steps, follows in ((played, True), (modelled, True), (drawn, False), (scrambled, False)):
        assert np.allclose(steps.next_obs[:, 0], steps.obs[:, 0] + 0.1 * steps.obs[:, 1], atol=1e-5) == follows
    close(np.sort(scrambled.actions, 0), np.sort(played.actions, 0), 0)
    close([drawn.obs.std(), drawn.actions.std()], [1, 3**-0.5], 0.05)


def test_point_mass_follows_its_equations():
    state, action = jnp.array([1.0, 2.0, 1.23]), jnp.array([-0.5])
    expected = {"dense": -0.03 - 0.25, "sparse": 0.75, "shaped": 0.75 - 9.9 * 0.03 + 2.3}
    for name, reward in expected.items():
        after, step = jaxrl.make("PointMass-v0", reward=name).task.step(KEY, state, action)
        close(after, [1.2, 1.95, 1.23])
        close(step.reward.item(), reward)


def test_erc_compares_discounted_returns():
    paths = [RNG.integers(9, size=length) for length in (2, 5, 3, 4)]
    episodes = [Episode(obs=path, actions=path[1:] % 5) for path in paths]
    returns = [[t[p[:-1], p[1:] % 5, p[1:]] @ 0.5 ** np.arange(len(p) - 1) for p in paths] for t in (A, B)]
    close(rewards.erc(looked_up(A), looked_up(B), episodes, gamma=0.5), pearson(*returns))


def test_npec_is_the_least_distance_over_scales_and_potentials():
    coverage, target = RNG.random(A.shape), 2 * A + B + grid(CORNER, 5.0 * TO_CORNER)
    shapings = np.array([grid(0 * CORNER, potential).ravel() for potential in np.eye(9)])

    def least(reward):
        columns, bounds = np.vstack([reward.ravel(), shapings]).T, ([0] + [-np.inf] * 9, np.inf)
        roots = np.sqrt(coverage.ravel())
        return optimize.lsq_linear(roots[:, None] * columns, roots * target.ravel(), bounds, "bvls").cost ** 0.5

    close(rewards.tabular_npec(A, target, gamma=GAMMA, coverage=coverage), least(A) / least(0 * A), 1e-4)
    found = [rewards.tabular_npec(GRIDS[name], GRIDS["sparse"], gamma=GAMMA) for name in ("dense", "penalty")]
    close(found, [0, 1])


def test_sampled_npec_approaches_the_exact_one():
    spec, target = jaxrl.Spec(observation_space=Discrete(9), action_space=Discrete(5)), 2 * A + B + 7 + GRIDS["dense"]
    for table in (A, -A, target + grid(0 * CORNER, np.arange(9.0))):
        found = rewards.npec(
            looked_up(table), looked_up(target), EVERY, gamma=GAMMA, spec=spec, hidden=(16,), updates=1000
        )
        close(found, rewards.tabular_npec(table, target, gamma=GAMMA), 0.02)


def test_a_bootstrap_interval_is_as_wide_as_the_standard_error_says():
    values = RNG.normal(3, 2, 400)
    found = rewards.bootstrap(
        lambda steps: steps.obs.mean(), Steps(obs=values, actions=values, next_obs=values + 99), resamples=2000
    )
    close(
        [found.estimate, found.low, found.high], values.mean() + np.array([0, -1.96, 1.96]) * values.std() / 20, 0.005
    )
    episodes = data.Dataset(Episode(obs=[0, 0], actions=[0], rewards=[reward]) for reward in (0, 1))
    assert rewards.bootstrap(lambda some: some.returns.mean(), episodes) == rewards.Interval(
        estimate=0.5, low=0, high=1
    )


def test_a_bootstrap_draws_flattened_episodes_whole_and_keeps_their_number_of_steps():
    steps, seen = (
        data.Dataset([Episode(obs=[0, 1, 2, 3], actions=[0] * 3), Episode(obs=[7, 8], actions=[0])]).flatten(),
        set(),
    )
    rewards.bootstrap(lambda some: seen.add(tuple(some.obs.tolist())) or 0, steps)
    assert seen == {(0, 1, 2, 7), (0, 1, 2, 0), (7, 0, 1, 2), (7, 7, 0, 1), (7, 7, 7, 0), (7, 7, 7, 7)}


def test_a_function_that_reads_a_changed_variable_is_compiled_again_and_no_other():
    def reward(steps):
        return weight * jnp.asarray(table)[steps.obs, steps.actions, steps.next_obs]

    fixed = looked_up(A)
    for weight, table, distance in ((1.0, A, 0), (-1.0, A, 1), (-1.0, -A, 0)):  # noqa: B007
        close(rewards.epic(fixed, reward, EVERY, gamma=GAMMA), distance)
    with compilations() as seen:
        rewards.epic(fixed, reward, EVERY, gamma=GAMMA)
    assert seen == []


def test_a_distance_matrix_is_drawn_with_its_names_and_numbers():
    from matplotlib.figure import Figure

    matrix = rewards.distance_matrix(GRIDS, functools.partial(rewards.tabular_epic, gamma=GAMMA))
    ax = matrix.plot(ax=Figure().subplots())
    close(ax.images[0].get_array()[0], [0, 0, 1, 0.160182])
    assert [label.get_text() for label in ax.get_yticklabels()] == list(GRIDS)
    assert [text.get_text() for text in ax.texts[:4]] == ["0.00", "0.00", "1.00", "0.16"]
    with pytest.raises(ValueError, match="from 'sparse' to 'flat'"):
        rewards.distance_matrix(GRIDS | {"flat": 0 * A}, functools.partial(rewards.tabular_epic, gamma=GAMMA))


@pytest.mark.parametrize("max_bytes", [4000, 40_000, 10**8])
def test_meshes_and_means_do_not_depend_on_the_budget(max_bytes):
    found = rewards.mesh(
        looked_up(A), obs=np.arange(7), actions=np.arange(5), next_obs=np.arange(9), max_bytes=max_bytes
    )
    close(found, A[:7])
    close(
        rewards.mean_rewards(looked_up(A), np.arange(7), EVERY[:401], max_bytes=max_bytes),
        A[:7, EVERY.actions[:401], EVERY.next_obs[:401]].mean(1),
    )


class Wide(nn.Module):
    @nn.compact
    def __call__(self, steps):
        x = jnp.concatenate([steps.obs, steps.actions, steps.next_obs], -1)
        return nn.Sequential([nn.Dense(256), nn.tanh, nn.Dense(256), nn.tanh, nn.Dense(1)])(x)[:, 0]


def test_the_compiled_means_of_a_linen_model_keep_to_the_budget(monkeypatch):
    steps, needed = rewards.independent_steps(jaxrl.make("PointMass-v0").spec, 4096), []
    means = meshes._means
    monkeypatch.setattr(meshes, "_means", lambda *given: needed.append(means.lower(*given).compile().memory_analysis()))
    model = Wide().bind(Wide().init(KEY, steps[:1]))
    for budget in (2**20, 2**23):
        rewards.mean_rewards(model, steps.obs, steps, max_bytes=budget)
        assert budget / 20 < needed[-1].temp_size_in_bytes < budget


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rewards.tabular_epic(A, A[:, :4], gamma=GAMMA), "b has shape"),
        (lambda: rewards.tabular_epic(A[0], A[0], gamma=GAMMA), r"\[S, A, S\]"),
        (lambda: rewards.tabular_epic(A, B, gamma=2), "gamma must be"),
        (lambda: rewards.tabular_epic(A, B, gamma=1, coverage=-np.ones(A.shape)), "coverage must be at least 0"),
        (lambda: rewards.tabular_epic(A, B * np.nan, gamma=1), "b is NaN"),
        (lambda: rewards.tabular_npec(A, 0 * A + 1, gamma=0.5), "nothing but shaping"),
        (lambda: rewards.epic(A, B, EVERY, gamma=1), "must be a function"),
        (lambda: rewards.epic(lambda steps: steps.obs[:, None], looked_up(A), EVERY, gamma=1), "a reward must map"),
        (lambda: rewards.epic(looked_up(A), looked_up(A), [], gamma=1), "dataset.flatten"),
        (
            lambda: rewards.mesh(looked_up(A), obs=[0] * 99, actions=[0] * 99, next_obs=[0], max_bytes=999),
            "mean_rewards",
        ),
        (lambda: rewards.mean_rewards(looked_up(A), [0], EVERY, max_bytes=8), "one step may take"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
