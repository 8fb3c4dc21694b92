import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.envs import Step, from_jax
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.helpers import Count, close


class ShortOrLong(Count):
    """Half of the episodes last 1 step, and the others 21."""

    def reset(self, key):
        return jnp.where(jax.random.bernoulli(key), 1, 21), jnp.zeros(1)

    def step(self, key, left, action):
        return left - 1, Step(obs=jnp.zeros(1), reward=1, terminated=left == 1)


def evaluate(env, **options):
    return jaxrl.evaluate(RandomPolicy(spec=env.spec), env, **options)


def test_short_episodes_are_not_favoured():
    evaluation = evaluate(from_jax(ShortOrLong(), num_envs=64), episodes=1001)
    assert len(evaluation.returns) == 1001
    assert abs(evaluation.mean_return - 11) < 1
    close(evaluation.lengths, evaluation.returns)


def test_the_seed_decides_the_episodes():
    first, again, other = (evaluate(from_jax(ShortOrLong()), seed=seed).returns.tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_an_endless_episode_is_capped_with_a_warning():
    with pytest.warns(UserWarning, match="2 of 2 episodes were stopped at max_steps=4"):
        evaluation = evaluate(from_jax(Count()), episodes=2, max_steps=4)
    assert evaluation.returns.tolist() == [10, 10]
    assert evaluation.capped.all()


def test_a_time_limit_is_no_cap():
    assert not evaluate(from_jax(Count(), max_episode_steps=4), episodes=2).capped.any()


@pytest.mark.parametrize("backend", ["jaxrl", "gymnasium"])
def test_a_plain_function_meets_the_episodes_that_a_policy_does(backend):
    class Leaning(jaxrl.Record):
        def init_memory(self, key, num_envs):
            return None

        def act(self, key, memory, obs, **context):
            return jaxrl.agents.Decision(action=(obs[:, 2] > 0).astype(int), memory=None, extras=None)

    env = jaxrl.make("CartPole-v1", backend=backend, num_envs=2)
    plain, compiled = (jaxrl.evaluate(policy, env, episodes=5) for policy in (lambda obs: int(obs[2] > 0), Leaning()))
    assert plain.returns.tolist() == plain.lengths.tolist() == compiled.returns.tolist()
    assert len(set(plain.returns)) > 1
    with pytest.raises(ValueError, match="action"):
        jaxrl.evaluate(lambda obs: [float("nan")], jaxrl.make("Pendulum-v1", backend=backend), episodes=1)
