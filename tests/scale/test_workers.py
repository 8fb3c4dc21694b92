"""Rollouts from real Ray workers."""

import ipaddress
import logging
import os
import signal
import threading
import time
from functools import partial

import gymnasium
import jax
import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl import presets
from jaxrl.envs import from_gymnasium, from_jax
from jaxrl.training.drivers import ray_cluster, ray_pool
from tests.helpers import KEY, RAW, close, stop_at
from tests.host.python_envs import Closing, Counter, Offset, fail_late, hang_late
from tests.training.test_info import AGENT, Coin, Delivery

pytestmark = [pytest.mark.usefixtures("loopback_only"), pytest.mark.xdist_group("ray")]
DQN = jaxrl.DQN(hidden=(), batch_size=4, buffer_size=1000, warmup_steps=8, rollout_length=3)


def descendants(word):
    found = []
    for process in psutil.Process().children(recursive=True):
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE and word in " ".join(process.cmdline()):
            found.append(process)
    return found


def kill_a_worker_at(step):
    def callback(report):
        if report.step >= step and not killed:
            killed.append(descendants("ray::Worker")[0])
            killed[0].kill()

    killed = []
    return callback


def test_appo_learns_on_a_cluster_that_keeps_to_loopback_while_a_worker_is_killed(caplog):
    config, seen = presets.load("appo", "CartPole-v1", overrides={"backend": "gymnasium"}), {}

    def look(report):
        ours = psutil.Process().children(recursive=True)
        sockets = [each for each in psutil.net_connections() if each.pid in {os.getpid(), *(p.pid for p in ours)}]
        seen.setdefault("listening", [each.laddr.ip for each in sockets if each.status == "LISTEN"])
        seen.setdefault("servers", descendants("dashboard.py"))

    callbacks = [look, kill_a_worker_at(30_000)]
    with caplog.at_level(logging.WARNING, "jaxrl"):
        result = jaxrl.train(config.agent, config.env, steps=config.options["steps"], workers=2, callbacks=callbacks)
    assert jaxrl.evaluate(result.policy, jaxrl.make("CartPole-v1")).mean_return > 475
    assert caplog.text.count("replacing it") == 1
    assert 0.9 < result.history["policy_lag"].mean() <= result.history["policy_lag"].max() <= 1
    assert result.history["importance_variance"].mean() > 1e-4

    addresses = [ipaddress.ip_address(each) for each in seen["listening"]]
    assert addresses
    assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)
    assert seen["servers"] == descendants("raylet") == []


class TestOnAClusterThatIsRunning:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def ray(cls):
        with ray_cluster.joined(2) as ray:
            yield ray
            assert ray.is_initialized()

    @pytest.mark.parametrize("lag", [0, 2])
    def test_replay_gets_each_environments_own_steps_across_a_death_and_a_resume(self, lag, tmp_path):
        env = from_gymnasium([partial(Offset, 1000 * index) for index in range(4)])
        options = {"steps": 120, "log_every": 12, "workers": 2, "max_policy_lag": lag, "out": tmp_path}
        jaxrl.train(DQN, env, **options, callbacks=[kill_a_worker_at(36), stop_at(96)])
        result = jaxrl.train(DQN, env, **options) if lag else jaxrl.load(tmp_path, env=env)
        buffer = DQN.replace(n_step=2, gamma=1.0).make_buffer()
        found = jax.jit(buffer.sample, static_argnums=2)(KEY, result.state.agent.replay, 2000).data
        assert buffer.size(result.state.agent.replay) == result.steps
        assert (found.next_obs - found.obs == found.rewards[:, None]).all()
        assert set((found.obs // 1000).ravel().tolist()) == {0, 1, 2, 3}
        assert result.history["policy_lag"].max() == lag

    def test_workers_take_over_jaxs_settings(self):
        def earn_if_strict(env, result):
            return result[0], float(jax.config.jax_default_matmul_precision == "highest"), *result[2:]

        env = from_gymnasium(partial(Counter, earn_if_strict), num_envs=2)
        with jax.default_matmul_precision("highest"):
            assert jaxrl.train(DQN, env, steps=24, workers=2).history["episode_return"][-1] == 2

    def test_workers_take_over_registered_ids_and_a_seeded_global_generator(self, monkeypatch):
        noisy = partial(Counter, lambda env, result: (result[0], np.random.rand(), *result[2:]))
        monkeypatch.setitem(gymnasium.registry, "Noisy-v0", gymnasium.envs.registration.EnvSpec("Noisy-v0", noisy))
        env = from_gymnasium(lambda: gymnasium.make("Noisy-v0", disable_env_checker=True), num_envs=2)

        def returns():
            np.random.seed(0)
            return jaxrl.train(DQN, env, steps=24, workers=2, max_policy_lag=0).history["episode_return"].tolist()

        assert returns() == returns()

    def test_a_slow_close_is_awaited_and_a_failing_one_is_raised(self, tmp_path, monkeypatch):
        monkeypatch.setattr(ray_pool, "_CLOSING_SECONDS", 0.1)
        failing, slow = partial(os.stat, "no such log"), partial(time.sleep, 2)
        env = from_gymnasium([partial(Closing, failing), partial(Closing, slow, folder=tmp_path)])
        with pytest.raises(FileNotFoundError, match="no such log"):
            jaxrl.train(DQN, env, steps=24, workers=2)
        assert list(tmp_path.iterdir()) == []

    def test_synchronous_workers_act_with_the_learners_own_policy_and_memory_on_two_devices(self):
        agent = jaxrl.PPO(memory="gru", hidden=(8,), memory_size=4, rollout_length=16, epochs=1, minibatches=1)
        agent = agent.replace(**RAW, gae_lambda=0.95, entropy_coef=0.0, critic_rate_factor=1.0)
        env = jaxrl.make("CartPole-v1", num_envs=4)
        history = jaxrl.train(agent.replace(learning_rate=0.1), env, steps=640, workers=2, devices=2).history
        np.testing.assert_allclose(history["approx_kl"], 0, atol=1e-7)
        assert history["episodes"].sum() > 10

    def test_ctrl_c_saves_while_a_worker_hangs(self, tmp_path):
        def interrupt_soon(report):
            threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()

        env, usual = (
            from_gymnasium(partial(Counter, hang_late)),
            signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        with pytest.raises(KeyboardInterrupt):
            jaxrl.train(DQN, env, steps=1000, workers=1, out=tmp_path, log_every=18, callbacks=[interrupt_soon])
        signal.signal(signal.SIGINT, usual)
        assert jaxrl.load(tmp_path, env=env).steps == 18

    def test_a_worker_that_keeps_failing_ends_the_run_with_its_error_and_a_checkpoint(self, tmp_path):
        env = from_gymnasium(partial(Counter, fail_late))
        with pytest.raises(KeyError, match="no such motor") as caught:
            jaxrl.train(DQN, env, steps=1000, workers=1, out=tmp_path)
        assert "failed 3 times" in caught.value.__notes__[-1]
        assert jaxrl.load(tmp_path, env=env).steps == 3 * 18  # Each life has six whole rollouts.


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        (DQN, from_gymnasium(Counter, num_envs=3), {"workers": 2}, "must divide num_envs, 3"),
        (DQN, from_gymnasium(gymnasium.make("CartPole-v1")), {"workers": 1}, "a factory"),
        (DQN, from_gymnasium(Counter), {"max_policy_lag": 1}, "needs workers"),
        (jaxrl.PPO(), from_gymnasium(Counter), {"workers": 1, "max_policy_lag": 1}, "APPO or an off-policy"),
    ],
)
def test_a_mistake_is_named(agent, env, options, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.train(agent, env, steps=10, **options)


@pytest.mark.parametrize(
    "env", [from_gymnasium(Delivery, num_envs=2), from_jax(Coin(), num_envs=2)], ids=["Python", "JAX"]
)
def test_the_workers_info_reaches_the_history(env):
    key = "cost" if isinstance(env, jaxrl.envs.JaxEnv) else "bill.cost"
    history = jaxrl.train(AGENT, env, steps=36, log_every=36, workers=2, info_keys=[key]).history
    expected = [3, history["episode_return"][0]] if key == "cost" else [3 * 3.5, 2 / 6]
    close([history[f"info/{key}"][0], history["success_rate"][0]], expected)
