"""The agents, unchanged, on Python environments."""

from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl import exploration
from jaxrl.envs import ObserveActionMask, from_gymnasium
from jaxrl.interfaces.random_policy import RandomPolicy
from tests import contract
from tests.agents.cases import init_learner
from tests.helpers import differ
from tests.host.python_envs import Counter, Match, MessyWalk, Walk

SMALL = {"hidden": (32,), "learning_rate": 1e-2}
REPLAY = SMALL | {"batch_size": 64, "buffer_size": 4096, "warmup_steps": 256}
PPO = jaxrl.PPO(**SMALL, rollout_length=32, epochs=4, minibatches=2, normalize_observations=True)


@pytest.mark.parametrize(
    ("agent", "continuous"),
    [
        (PPO.replace(entropy_coef=0.6), False),  # Or it settles before it has found the one exception.
        (jaxrl.DQN(**REPLAY), False),
        (jaxrl.SAC(**REPLAY), True),
        (jaxrl.TD3(**REPLAY, actor_learning_rate=1e-3, noise=exploration.OrnsteinUhlenbeck(scale=0.5)), True),
    ],
    ids=["ppo", "dqn", "sac", "td3"],
)
def test_agents_learn_from_nested_observations(agent, continuous):
    env = from_gymnasium(partial(Match, continuous), num_envs=8)
    result = jaxrl.train(agent, env, steps=8000)
    assert jaxrl.evaluate(result.policy, env).mean_return > 0.85  # No fixed action earns more than 0.34.
    assert result.policy(Match().reset(seed=0)[0]).shape == ()


@pytest.mark.xdist_group("match")
def test_neither_subprocesses_nor_logging_nor_evaluation_change_what_is_learned():
    plain = jaxrl.train(PPO, from_gymnasium(Match, num_envs=8), steps=1024)
    busy = jaxrl.train(PPO, from_gymnasium(Match, num_envs=8, processes=2), steps=1024, log_every=700, eval_every=1024)
    other = jaxrl.train(PPO, from_gymnasium(Match, num_envs=8), steps=1024, seed=1)
    assert not differ(plain.policy, busy.policy)
    assert differ(plain.policy, other.policy)


@pytest.mark.parametrize("agent", [PPO, jaxrl.DQN(**REPLAY, tau=0.1, target_period=1)])
def test_reset_steps_reach_no_loss_and_no_normaliser(agent):
    def factory():
        return Counter(lambda env, result: (result[0], 1.0, result[3], False, {}))

    agent = agent.replace(gamma=0.5, normalize_observations=True)
    learner = jaxrl.train(agent, from_gymnasium(SyncVectorEnv([factory] * 8)), steps=6144).state.learner
    np.testing.assert_allclose(learner.normalizers.obs_stats.mean, [0.5], atol=1e-3)
    np.testing.assert_allclose(agent.value(learner, np.array([[0.0], [1.0]])), [1.5, 1.0], atol=0.05)


def test_ppo_acts_in_any_mix_of_spaces():
    space = Dict(
        grid=Box(np.array([[0.1, -5]]), np.array([[0.3, 7]]), dtype=np.float64),
        free=Box(-np.inf, np.inf, (2,)),
        rest=Tuple([Discrete(3, start=5), MultiDiscrete([[2, 3]], start=[[1, -1]]), MultiBinary((2, 2))]),
    )
    seen = []

    class Picky(Counter):
        action_space = space

        def step(self, action):
            seen.append(action)
            return super().step(action)

    jaxrl.train(PPO, from_gymnasium(Picky, num_envs=2), steps=128)
    assert len(seen) == 128
    assert all(space.contains(action) for action in seen)
    assert {action["grid"][0, 0] for action in seen} >= {0.3}


class Lottery(Counter):
    """Lasts as many steps as its seed says: 1 or 20."""

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.left = self.np_random.choice([1, 20])
        return super().reset()

    def step(self, action):
        self.left -= 1
        return np.zeros(1), 1.0, self.left == 0, False, {}


def test_evaluation_does_not_favour_short_episodes_or_depend_on_the_number_of_instances():
    policy = RandomPolicy(spec=from_gymnasium(Lottery).spec)
    few, many = (jaxrl.evaluate(policy, from_gymnasium(Lottery, num_envs=n), episodes=201) for n in (2, 300))
    vector = jaxrl.evaluate(policy, from_gymnasium(SyncVectorEnv([Lottery] * 50)), episodes=201)
    assert few.returns.tolist() == many.returns.tolist() == many.lengths.tolist()
    assert len(vector.returns) == 201
    assert set(vector.returns) == {1, 20}
    assert 8.5 < few.mean_return < 12.5
    assert 8.5 < vector.mean_return < 12.5


def test_evaluation_stops_an_endless_episode():
    env = from_gymnasium(partial(Counter, lambda env, result: (*result[:3], False, {})), num_envs=2)
    with pytest.warns(UserWarning, match="3 of 3 episodes were stopped"):
        assert jaxrl.evaluate(RandomPolicy(spec=env.spec), env, episodes=3, max_steps=9).returns.tolist() == [9, 9, 9]


def test_masks_from_info_and_from_a_method_are_obeyed():
    lanes, _ = contract.record(from_gymnasium(lambda: ObserveActionMask(gymnasium.make("Taxi-v4"))), 50)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    assert all(taxi.action_mask(int(step.obs["obs"]))[step.actions] for step in lanes[0])

    env = Counter()
    env.action_space, env.action_masks = MultiDiscrete([2, 3]), lambda: [[False, True], [True, False, True]]
    lanes, _ = contract.record(from_gymnasium(ObserveActionMask(env)), 50)
    assert {tuple(jax.device_get(step.actions)) for step in lanes[0]} == {(1, 0), (1, 2)}


def test_a_policy_takes_the_untidy_observations_that_training_took():
    policy = PPO.policy(init_learner(PPO, from_gymnasium(Walk).spec), explore=False)
    tidy, messy = ([policy(kind().reset(seed=seed)[0]) for seed in range(20)] for kind in (Walk, MessyWalk))
    assert tidy == messy
    assert len(set(tidy)) > 1
    assert policy(MessyWalk().reset(seed=0)[0]).shape == ()


def test_ppo_takes_no_step_on_a_minibatch_of_reset_steps():
    agent = jaxrl.PPO(hidden=(), rollout_length=3, minibatches=3, epochs=1)
    history = jaxrl.train(agent, from_gymnasium(SyncVectorEnv([Counter])), steps=6).history
    assert history["updates"].tolist() == [2, 2]
    np.testing.assert_allclose(history["entropy"], np.log(2), rtol=1e-3)
