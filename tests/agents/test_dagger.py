"""DAgger, on a task where only the learner's own mistakes show it most of the states."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import jaxrl
from jaxrl.envs import Step, from_gymnasium, from_jax
from tests.helpers import KEY, assert_identical, close, stop_at

SMALL = {"hidden": (16,), "rollout_length": 8, "updates": 16, "batch_size": 32, "buffer_size": 512}
PLACES = {"place": np.arange(-2, 3, dtype=np.float32)[:, None]}
STEPS = 1024


class Lane(jaxrl.Record):
    """A car that begins in the middle lane, where the expert keeps it. `secret` is twice its place."""

    observation_space = Dict(place=Box(-2.0, 2.0, (1,)), secret=Box(-4.0, 4.0, (1,)))
    action_space = Discrete(3, start=-1)

    def reset(self, key):
        return jnp.zeros(1), {"place": jnp.zeros(1), "secret": jnp.zeros(1)}

    def step(self, key, place, action):
        place = jnp.clip(place + action, -2, 2)
        return place, Step(obs={"place": place, "secret": 2 * place}, reward=0.0)


class PythonLane(gymnasium.Env):
    observation_space, action_space = Lane.observation_space, Lane.action_space

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(1, np.float32)
        return {"place": self.place, "secret": 2 * self.place}, {}

    def step(self, action):
        self.place = np.float32(np.clip(self.place + action, -2, 2))
        return {"place": self.place, "secret": 2 * self.place}, 0.0, False, False, {}


def steer(obs):
    return -jnp.sign(obs["secret"][0]).astype(int)


def steer_in_python(obs):
    return -1 if obs["secret"][0] > 0 else 1 if obs["secret"][0] < 0 else 0


def student(expert):
    return jaxrl.DAgger(**SMALL, expert=expert, critic_only=("secret",))


IN_JAX = from_jax(Lane(), num_envs=4, max_episode_steps=8)
IN_PYTHON = from_gymnasium(PythonLane, num_envs=4, max_episode_steps=8)
RECOVERY = [1, 1, 0, -1, -1]


@pytest.fixture(scope="module")
def trained():
    return jaxrl.train(student(steer), IN_JAX, steps=STEPS)


def test_it_learns_to_recover_where_cloning_the_experts_episodes_does_not(trained):
    assert trained.policy(PLACES).tolist() == RECOVERY
    episodes = jaxrl.data.record(steer_in_python, IN_PYTHON, episodes=8)
    cloning = jaxrl.BC(hidden=(16,), batch_size=32, critic_only=("secret",))
    assert jaxrl.train_offline(cloning, episodes, steps=512, validation=None).policy(PLACES).tolist() == [0] * 5


def test_a_python_function_labels_each_real_step_once():
    asked = []

    def expert(obs):
        asked.append(obs)
        return steer_in_python(obs)

    # It takes a step of padding after each episode.
    vector = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(PythonLane(), 7)] * 4)
    assert jaxrl.train(student(expert), from_gymnasium(vector), steps=STEPS).policy(PLACES).tolist() == RECOVERY
    assert len(asked) == STEPS * 7 // 8


def test_a_policy_teaches_and_a_folder_resumes_and_loads_without_it(trained, tmp_path):
    agent, options = student(trained.policy), {"steps": STEPS, "seed": 1}
    jaxrl.train(agent, IN_JAX, **options, out=tmp_path, callbacks=[stop_at(64)])
    other = student(jax.tree.map(jnp.negative, trained.policy))
    with pytest.raises(ValueError, match="expert"):
        jaxrl.train(other, IN_JAX, **options, out=tmp_path)
    resumed = jaxrl.train(agent, IN_JAX, **options, out=tmp_path)
    assert_identical(resumed.state, jaxrl.train(agent, IN_JAX, **options).state)
    assert jaxrl.load_policy(tmp_path)(PLACES).tolist() == RECOVERY
    assert_identical(jaxrl.load(tmp_path, expert=trained.policy, env=IN_JAX).state, resumed.state)


def test_ppo_starts_as_the_student_ended(trained):
    agent = jaxrl.PPO(hidden=(16,), critic_only=("secret",), rollout_length=8, epochs=1, learning_rate=0.0)
    result = jaxrl.train(agent, IN_JAX, steps=32, init=jaxrl.Init(trained, freeze=["normalizers/observations"]))
    close(result.policy.output(PLACES).logits, trained.policy.output(PLACES).logits)


def test_an_untraceable_expert_is_refused_on_a_jax_environment_and_the_folder_stays_usable(tmp_path):
    for expert in (steer_in_python, lambda obs: -np.sign(obs["secret"][0])):
        with pytest.raises(TypeError, match=r"cannot trace this expert.*jax\.numpy.*Python environment"):
            jaxrl.train(student(expert), IN_JAX, steps=STEPS, out=tmp_path)
    jaxrl.train(student(steer), IN_JAX, steps=STEPS, out=tmp_path)
    assert jaxrl.load_policy(tmp_path)(PLACES).tolist() == RECOVERY


class Jobs(gymnasium.Env):
    observation_space, action_space = Dict(jobs=Box(0, 1, (3, 1)), action_mask=MultiBinary(3)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"jobs": self.np_random.random((3, 1), np.float32), "action_mask": np.int8([1, 1, 0])}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_it_chooses_from_a_set_and_refuses_a_masked_label():
    answers = {"rows": 2}
    agent = jaxrl.DAgger(
        **SMALL, expert=lambda obs: obs["jobs"][: answers["rows"]].argmax(), sets=("jobs",), choose_from="jobs"
    )
    policy = jaxrl.train(agent, env := from_gymnasium(Jobs, num_envs=4), steps=256).policy
    assert policy({"jobs": np.float32([[0.1], [0.2], [0.9]]), "action_mask": np.int8([1, 1, 1])}) == 2
    answers["rows"] = 3
    with pytest.raises(jaxrl.TrainingError, match="the expert gave an action that is masked"):
        jaxrl.train(agent, env, steps=256)


@pytest.mark.parametrize(
    ("expert", "error", "message"),
    [
        (None, ValueError, "DAgger needs an expert"),
        ("steer", TypeError, "expert must be a function of one observation, or a policy"),
        (lambda obs: [0, 1], ValueError, "action has shape(.|\n)*the expert"),
        (lambda obs: 1 / 0, ZeroDivisionError, "the expert"),
    ],
)
def test_a_bad_expert_is_named(expert, error, message):
    with pytest.raises(error, match=message):
        jaxrl.train(student(expert), IN_PYTHON, steps=32)


def test_a_teacher_of_another_task_is_refused(trained):
    with pytest.raises(ValueError, match="the expert cannot act on Box"):
        jaxrl.train(jaxrl.DAgger(**SMALL, expert=trained.policy), jaxrl.make("CartPole-v1"), steps=8)


def test_an_expert_with_memory_is_refused():
    teacher = jaxrl.PPO(hidden=(), memory="gru", memory_size=2)
    policy = jax.eval_shape(lambda: teacher.policy(teacher.init_learner(KEY, IN_JAX.spec), explore=False))
    with pytest.raises(ValueError, match="expert has memory"):
        student(policy)
