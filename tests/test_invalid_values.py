"""A number out of range raises where it is known, and gives NaN where it is traced. A setting is one number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import exploration, losses, returns, schedules, targets, transforms
from tests.helpers import KEY, close

ONE = np.ones(2, "f")
STEPS = {"rewards": ONE, "terminated": [0, 0], "truncated": [0, 0], "gamma": 0.5}
Q = {"q_values": np.eye(2), "next_q_values": np.eye(2), "actions": [1, 0]}
PPO = {"log_probs": 0.0, "advantages": 1.0}
TD = {"q_values": ONE, "actions": 0, "rewards": 1.0, "discounts": 0.5, "next_target_q_values": ONE}
# A function of one number, a valid value and an invalid one.
CASES = {
    "gae_lambda": (lambda x: returns.gae(**STEPS, values=ONE, next_values=ONE, gae_lambda=x), 1.0, -0.1),
    "td_lambda": (lambda x: returns.q_lambda(**STEPS, **Q, td_lambda=x), 0, 2),
    "huber_delta": (lambda x: losses.dqn(**TD, huber_delta=x).loss, 0.1, 0.0),
    "clip": (lambda x: losses.ppo_clip(**PPO, old_log_probs=0.0, clip=x), 0.0, -0.1),
    "clip of values": (lambda x: losses.ppo_value(values=0.0, targets=1.0, old_values=0.0, clip=x), 0.1, np.inf),
    "max_ratio": (
        lambda x: losses.appo_clip(**PPO, behavior_log_probs=0.0, target_log_probs=0.0, clip=0.2, max_ratio=x),
        2.0,
        0.0,
    ),
    "max_ratio of skills": (
        lambda x: losses.skill_dynamics(log_probs=1.0, policy_log_probs=0.0, behavior_log_probs=0.0, max_ratio=x),
        1.0,
        0.5,
    ),
    "expectile": (lambda x: losses.expectile(values=0.0, targets=1.0, expectile=x), 0.7, 1.5),
    "scale of advantages": (lambda x: losses.marwil_policy(**PPO, beta=1.0, scale=x), 1.0, -1.0),
    "scale of bins": (lambda x: transforms.hl_gauss(values=0.5, edges=[0.0, 1.0, 2.0], scale=x), 1.0, -1.0),
    "atoms": (lambda x: transforms.two_hot(values=0.5, atoms=[0.0, x, 2.0]), 1.0, 3.0),
    "step_size": (
        lambda x: transforms.PopArt.init().update(targets=ONE, kernel=ONE[:, None], bias=ONE[:1], step_size=x)[1],
        0.5,
        2.0,
    ),
    "tau": (lambda x: targets.sync(online=1.0, target=0.0, tau=x, step=1, period=2), 0.5, 2.0),
    "period": (lambda x: targets.sync(online=1.0, target=0.0, step=1, period=x), 1, 0),
    "until": (lambda x: schedules.Linear(begin=0.5, until=x)(0.9), 1.0, 0.2),
    "power": (lambda x: schedules.Polynomial(start=1.0, end=0.0, power=x)(0.5), 1.0, -1.0),
    "scale of noise": (lambda x: exploration.Gaussian(scale=x).perturb(KEY, None, ONE)[1], 1.0, -1.0),
    "theta": (lambda x: exploration.OrnsteinUhlenbeck(theta=x).perturb(KEY, ONE, ONE)[1], 1.0, 3.0),
    "gamma": (lambda x: jaxrl.PPO(gamma=x).gamma, 0.9, 1.1),
}


@pytest.mark.parametrize("name", CASES)
def test_no_number_comes_of_an_invalid_one(name):
    function, valid, invalid = CASES[name]
    compiled = jax.jit(function)
    assert np.isfinite(compiled(valid)).all()
    close(compiled(valid), function(valid))
    with pytest.raises(ValueError, match=name.split()[0]):
        function(invalid)
    assert np.isnan(compiled(invalid)).any()


def test_a_discount_of_minus_one_gives_negamax_values():
    game = {"rewards": [0.0, 0.0, 1.0], "terminated": [0, 0, 1], "truncated": [0, 0, 0]}
    assert returns.discounted(**game, gamma=-1.0).tolist() == [1, -1, 1]


@pytest.mark.parametrize(("beyond", "edge"), [(-0.5, 0.0), (1.5, 1.0)])
def test_epsilon_saturates(beyond, edge):
    def actions(epsilon):
        return exploration.epsilon_greedy(KEY, q_values=np.eye(9), epsilon=epsilon).tolist()

    assert actions(beyond) == actions(edge)


@pytest.mark.parametrize("kind", jaxrl.agents.BUILT_IN)
def test_no_numeric_setting_takes_several_values(kind):
    numbers = {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(kind()) if len(path) == 1}
    assert numbers
    for name, value in numbers.items():
        with pytest.raises(ValueError, match=rf"{name} must be a single number, but has shape \(2,\)"):
            kind(**{name: np.full(2, value)})


def test_a_schedule_of_several_values_is_refused_but_ones_own_may_hold_a_table():
    class Table(schedules.Schedule):
        rates: jax.Array

        def __call__(self, progress):
            return jnp.interp(progress, jnp.arange(2.0), self.rates)

    assert jaxrl.PPO(learning_rate=Table(rates=ONE)).learning_rate(0.5) == 1
    with pytest.raises(ValueError, match=r"learning_rate\.start must be a single number"):
        jaxrl.PPO(learning_rate=schedules.Linear(start=ONE, end=0.0))


def test_a_setting_may_be_a_0d_array_or_mapped_over():
    assert jaxrl.DQN(gamma=jnp.float32(0.5), target_period=np.array(3)).target_period == 3
    agents = jax.vmap(lambda gamma, period: jaxrl.DQN(gamma=gamma, target_period=period))(ONE / 2, np.array([3, 4]))
    assert (agents.gamma.tolist(), agents.target_period.tolist()) == ([0.5, 0.5], [3, 4])
    assert agents.target_period.dtype.kind == "i"


@pytest.mark.parametrize("kind", [exploration.Gaussian, exploration.OrnsteinUhlenbeck])
def test_noise_takes_a_scale_for_each_action(kind):
    def perturbed(scale):
        noise = kind(scale=np.float32(scale))
        return noise.perturb(KEY, noise.init((3, 2)), np.zeros((3, 2), "f"))[1]

    close(perturbed([0, 2]), perturbed(1) * np.float32([0, 2]))
    with pytest.raises(ValueError, match=r"scale has shape \(3, 1\)"):
        perturbed([[1], [2], [3]])
