"""Which path a run takes, and that the two agree."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxrl
from jaxrl.cli import main
from jaxrl.kernels import build, library
from tests.helpers import KEY, assert_identical, close, stop_at

pytestmark = pytest.mark.usefixtures("native")
CARTPOLE = jaxrl.make("CartPole-v1", num_envs=4)


@pytest.fixture
def set_variables(monkeypatch):
    def change(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        library.status.cache_clear()

    yield change
    monkeypatch.undo()
    library.status.cache_clear()


def python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"} | variables
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def learner_of(agent):
    return jax.eval_shape(agent.init_learner, KEY, CARTPOLE.spec)


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({}, 1),
        ({"dueling": True}, 1),
        ({"layer_norm": True}, 1),
        ({"hidden": (512, 512)}, 0),
        ({"hidden": ()}, 0),
        ({"activation": jnp.sin}, 0),
        ({"network": jaxrl.networks.MLP()}, 1),
    ],
)
def test_small_networks_take_one_call_and_others_none(settings, calls):
    agent = jaxrl.DQN(**{"layer_norm": False} | settings)
    text = jax.jit(agent.q_values).lower(learner_of(agent), jnp.zeros((3, 4))).as_text()
    assert text.count("@jaxrl_mlp_forward") == calls


def test_weights_of_other_sizes_than_the_settings_are_still_an_error():
    with pytest.raises(Exception, match=r"shape \(64, 32\)"):
        jax.eval_shape(jaxrl.DQN(hidden=(64, 32)).q_values, learner_of(jaxrl.DQN()), jnp.zeros((3, 4)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_network_works_under_a_users_own_sharding(axis_type):
    agent, obs = jaxrl.DQN(hidden=(3,)), np.linspace(-1, 1, 8, dtype="f").reshape(2, 4)
    mesh = jax.make_mesh((1,), ("data",), (axis_type,))
    learner = jax.device_get(jax.jit(lambda: agent.init_learner(KEY, CARTPOLE.spec))())

    def gradient(obs):
        def loss(params):
            return agent.q_values(learner.replace(critic=learner.critic.replace(params=params)), obs).sum()

        return jax.grad(loss)(learner.critic.params)

    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec())
    sharded = jax.device_put(obs, jax.NamedSharding(mesh, PartitionSpec("data")))
    jax.tree.map(close, jax.jit(mapped)(sharded), jax.jit(gradient)(obs))
    close(jax.jit(agent.q_values)(learner, sharded), jax.jit(agent.q_values)(learner, obs))


def test_observations_that_are_split_over_devices_stay_so():
    code = """
import jax, jaxrl
agent, env = jaxrl.DQN(), jaxrl.make("CartPole-v1")
split = jax.NamedSharding(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data"))
learner = jax.eval_shape(agent.init_learner, jax.random.key(0), env.spec)
print(jax.jit(agent.q_values).lower(learner, jax.numpy.zeros((8, 4), device=split)).compile().output_shardings == split)
"""
    assert python(code, JAX_NUM_CPU_DEVICES="2") == "True\n"


RUN = """
import jaxrl
from tests.helpers import stop_at
from jaxrl.kernels import library
assert not library.status().is_native
agent, env = jaxrl.PPO(rollout_length=64, epochs=2), jaxrl.make("CartPole-v1", num_envs=4)
jaxrl.train(agent, env, steps=1024, out={folder!r}, callbacks=[stop_at(512)], progress=False)
"""


def test_a_run_moves_between_the_paths_and_its_threads_change_no_bit(tmp_path, set_variables):
    agent = jaxrl.PPO(rollout_length=64, epochs=2)
    train = functools.partial(jaxrl.train, agent, CARTPOLE, steps=1024, progress=False)
    set_variables(JAXRL_THREADS="1")
    whole = train()
    set_variables(JAXRL_THREADS="3")
    assert_identical(train().state, whole.state)

    train(out=tmp_path, callbacks=[stop_at(256)])
    python(RUN.format(folder=str(tmp_path)), JAXRL_KERNELS="off")
    assert jaxrl.load(tmp_path).steps == 512
    mixed = train(out=tmp_path)
    np.testing.assert_array_equal(mixed.history["episodes"], whole.history["episodes"])
    jax.tree.map(functools.partial(close, tolerance=1e-4), mixed.state.learner, whole.state.learner)


def test_info_says_which_path_is_in_use_and_why(capsys, set_variables, monkeypatch, tmp_path):
    def kernels(**variables):
        set_variables(**variables)
        assert main(["info"]) == 0
        lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
        assert lines["jax"] == jax.__version__
        return lines["kernels"]

    assert kernels(JAXRL_KERNELS="baseline", JAXRL_THREADS="3") == "native: baseline instructions, on up to 3 threads"
    assert kernels(JAXRL_KERNELS="off") == "plain JAX: JAXRL_KERNELS is off"
    monkeypatch.setattr(build, "library_path", lambda: tmp_path / "library.so")
    assert kernels(JAXRL_KERNELS="on").startswith("plain JAX: the kernels were not built")
    (tmp_path / "library.so").write_text("cut short")
    library.shared_library.cache_clear()
    assert kernels().startswith("plain JAX: the kernels did not load")


@pytest.mark.parametrize(("name", "value"), [("JAXRL_KERNELS", "0"), ("JAXRL_THREADS", "0"), ("JAXRL_THREADS", "two")])
def test_a_bad_variable_is_named(set_variables, name, value):
    set_variables(**{name: value})
    with pytest.raises(ValueError, match=name):
        library.status()
