"""Joint masks, and masks that allow nothing."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import jaxrl
from jaxrl.distributions import Categorical
from jaxrl.distributions.discrete import JointCategorical
from jaxrl.envs import ObserveActionMask, Step, from_gymnasium, from_jax, wrappers
from jaxrl.interfaces.random_policy import RandomPolicy
from jaxrl.spaces import masks
from tests import contract
from tests.helpers import KEY, close

# No mask of each part alone gives this: every row and every column has an allowed cell.
CELLS = np.array([[1, 0, 0], [0, 1, 1]], np.int8)


def joint(probabilities, allowed):
    return JointCategorical.of([Categorical(logits=np.log(each)) for each in probabilities], jnp.ravel(allowed))


def test_a_joint_mask_renormalises_over_the_allowed_combinations():
    @jax.jit
    def measures():
        ours, uniform = joint([[0.4, 0.6], [0.5, 0.3, 0.2]], CELLS), joint([[0.5] * 2, [1 / 3] * 3], CELLS)
        pairs = [*itertools.product(range(2), range(3)), (0, 3), (1, -1)]
        draws = jax.vmap(ours.sample)(jax.random.split(KEY, 4000))
        return jnp.array([ours.log_prob(pair) for pair in pairs]), ours.entropy(), ours.kl(uniform), ours.mode(), draws

    log_probs, entropy, kl, mode, (rows, columns) = measures()
    allowed = np.array([0.2, 0.18, 0.12]) / 0.5
    close(np.exp(log_probs), [0.4, 0, 0, 0, 0.36, 0.24, np.nan, np.nan])
    close(entropy, -(allowed * np.log(allowed)).sum())
    close(kl, (allowed * np.log(3 * allowed)).sum())
    assert mode == (0, 0)  # Each part's own best would give the forbidden (1, 0).
    close(np.bincount(3 * rows + columns, minlength=6) / 4000, [0.4, 0, 0, 0, 0.36, 0.24], 0.03)


class Board(jaxrl.Record):
    """One step. The last cell pays most of those that are allowed, and a forbidden one gives NaN."""

    observation_space = Dict(action_mask=Dict(cell=MultiBinary((2, 3))))
    action_space = Dict(cell=MultiDiscrete([2, 3], start=[5, -1]), other=Discrete(2))

    def reset(self, key):
        return 0, {"action_mask": {"cell": CELLS}}

    def step(self, key, state, action):
        row, column = action["cell"] - jnp.array([5, -1])
        reward = jnp.where(jnp.asarray(CELLS)[row, column], column, jnp.nan)
        return state, Step(obs=self.reset(key)[1], reward=reward, terminated=True)


def test_ppo_learns_under_a_joint_mask_in_a_nested_action():
    agent = jaxrl.PPO(hidden=(), rollout_length=8, minibatches=1, learning_rate=0.02, kl_coef=0.01)
    result = jaxrl.train(agent, from_jax(Board(), num_envs=8), steps=1280)
    assert result.policy({"action_mask": {"cell": CELLS}})["cell"].tolist() == [6, 1]
    assert result.policy({"action_mask": {"cell": [[0, 1, 0], [0, 0, 0]]}})["cell"].tolist() == [5, 0]
    with pytest.raises(ValueError, match=r"allowed no action.*allow_empty_mask"):
        result.policy({"action_mask": {"cell": 0 * CELLS}})


def test_random_play_draws_only_allowed_combinations_of_three_parts():
    allowed = np.random.default_rng(0).random((2, 3, 4)) < 0.3
    spec = jaxrl.Spec(observation_space=Dict(action_mask=MultiBinary((2, 3, 4))), action_space=MultiDiscrete([2, 3, 4]))
    obs = {"action_mask": np.broadcast_to(allowed, (300, 2, 3, 4))}
    actions = jax.jit(RandomPolicy(spec=spec).act)(KEY, None, obs).action
    assert np.unique(actions, axis=0).tolist() == np.argwhere(allowed).tolist()


def test_a_misshapen_mask_is_told_both_shapes():
    spec = jaxrl.Spec(observation_space=Dict(action_mask=MultiBinary((3, 2))), action_space=MultiDiscrete([2, 3]))
    with pytest.raises(ValueError, match=r"shape \(5,\), or a joint one of shape \(2, 3\)"):
        masks.allowed(spec, {"action_mask": CELLS.T})


@pytest.mark.parametrize("convert", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("actions", "given", "expected"),
    [
        (Discrete(2), [[0, 0], [0, 1]], [[1, 1], [0, 1]]),
        (MultiDiscrete([2, 3]), [[0, 0, 0, 1, 0], [1, 0, 0, 0, 0]], [[1, 1, 0, 1, 0], [1, 0, 1, 1, 1]]),
        (MultiDiscrete([2, 2]), [[[0, 0], [0, 1]], [[0, 0], [0, 0]]], [[[0, 0], [0, 1]], [[1, 1], [1, 1]]]),
    ],
)
def test_only_the_part_with_no_choice_is_refilled(convert, actions, given, expected):
    own, obs = Dict(action_mask=MultiBinary(np.shape(given)[1:])), {"action_mask": convert(given, np.int8)}
    alone = masks.refilled(jaxrl.Spec(observation_space=own, action_space=actions), obs)["action_mask"]
    team = jaxrl.Spec(observation_space=Dict(a=own), action_space=Dict(a=actions))
    assert alone.tolist() == masks.refilled(team, {"a": obs})["a"]["action_mask"].tolist() == expected
    assert (type(alone), alone.dtype) == (type(obs["action_mask"]), np.int8)


class DeadEnd(jaxrl.Record):
    """Allows the second action, then nothing, and ends a step after that."""

    observation_space = Dict(action_mask=MultiBinary(2))
    action_space = Discrete(2)

    def reset(self, key):
        return 0, {"action_mask": jnp.array([0, 1])}

    def step(self, key, time, action):
        return time + 1, Step(obs={"action_mask": jnp.array([0, 0])}, reward=1.0, terminated=time == 1)


class PythonDeadEnd(gymnasium.Env):
    observation_space, action_space = DeadEnd.observation_space, DeadEnd.action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"action_mask": [0, 1]}, {}

    def step(self, action):
        self.time += 1
        return {"action_mask": [0, 0]}, 1.0, self.time == 2, False, {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.allow_empty_mask(from_jax(DeadEnd())),
        lambda: from_gymnasium(PythonDeadEnd, allow_empty_mask=True),
    ],
)
def test_an_empty_mask_can_be_allowed(make):
    (lane,), history = contract.record(make(), 40)
    assert [{int(step.actions) for step in lane[time::2]} for time in (0, 1)] == [{1}, {0, 1}]
    assert history["episode_return"] == [2]


def test_an_empty_mask_names_the_setting_that_allows_it():
    with pytest.raises(jaxrl.TrainingError, match=r"allowed no action at step 2; .*allow_empty_mask"):
        contract.record(from_gymnasium(PythonDeadEnd), 5)
    with pytest.raises(ValueError, match="allow_empty_mask needs a Dict observation with an action_mask"):
        jaxrl.make("CartPole-v1", allow_empty_mask=True)
    with pytest.raises(TypeError, match="allow_empty_mask must be true or false"):
        from_gymnasium(PythonDeadEnd, allow_empty_mask="no")


def test_a_joint_mask_is_moved_from_a_method_to_the_observation():
    env = PythonDeadEnd()
    env.observation_space, env.action_space, env.action_masks = Box(0, 1), MultiDiscrete([2, 3]), CELLS.tolist
    wrapped = ObserveActionMask(env, joint=True)
    assert wrapped.observation_space["action_mask"] == MultiBinary((2, 3))
    assert wrapped.reset()[0]["action_mask"].tolist() == CELLS.tolist()
