"""What an environment's `info` and a callback add to the history, evaluations, loggers and recorded episodes."""

import csv

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxrl
from jaxrl.envs import Step, from_gymnasium, from_jax
from jaxrl.interfaces.random_policy import RandomPolicy
from jaxrl.storage.history import RunHistory
from tests.contract import Recorder
from tests.helpers import KEY, close, stop_at

AGENT = jaxrl.PPO(hidden=(), rollout_length=6, epochs=1, minibatches=1)
pytestmark = pytest.mark.xdist_group("info")


class Delivery(gymnasium.Env):
    """Episode n ends after 3 steps at a cost of 3 * price * n. Only every third one says that it has succeeded."""

    observation_space, action_space = Box(0, 3, (1,)), Discrete(2)

    def __init__(self, price=1.0):
        self.price, self.episode, self.time, self.info = price, 1, 0, {}

    def reset(self, *, seed=None, options=None):
        self.time, self.episode = 0, self.episode + (self.time == 3)
        self.info.clear()
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        self.time += 1
        self.info |= {"bill": {"cost": self.time * self.price * self.episode}, "note": "text"}
        if self.time == 3 and self.episode % 3 == 0:
            self.info["is_success"] = True
        return np.float32([self.time]), self.price, self.time == 3, False, self.info


class Coin(jaxrl.Record):
    """Its return is `price` for heads, which is a success, and 0 for tails. It ends at a cost of 3 * price."""

    price: float = 1.0
    sides: int = jaxrl.static(default=2)

    observation_space, action_space = Box(0, 3, (1,)), Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, time, action):
        time, heads = time + 1, jax.random.bernoulli(key)
        info = {"is_success": heads, "cost": jnp.float32(time) * self.price, "pair": jnp.zeros(2)}
        reward = jnp.where(heads & (time == 3), self.price, 0.0)
        return time, Step(obs=jnp.float32(time)[None], reward=reward, terminated=time == 3, info=info)


class Rows:
    def open(self, settings, step):
        self.rows = []

    def log(self, step, metrics):
        self.rows.append(metrics)

    def close(self):
        pass


def test_a_python_environments_last_steps_reach_the_history_the_loggers_and_the_folder(tmp_path):
    env, logger = from_gymnasium([Delivery, lambda: Delivery(3.0)]), Rows()
    options = {"log_every": 12, "eval_every": 24, "eval_episodes": 8, "loggers": [logger], "out": tmp_path}
    history = jaxrl.train(AGENT, env, steps=48, info_keys=["bill.cost"], **options).history
    close(history["info/bill.cost"], 3 * 2 * np.array([1.5, 3.5, 5.5, 7.5]))
    close(history["success_rate"], [np.nan, 0.5, 0.5, 0])
    close(history["eval_success_rate"], [np.nan, 0.25, np.nan, 0.25])
    close(history["eval_info/bill.cost"], [np.nan, 15, np.nan, 15])
    assert [row.get("success_rate") for row in logger.rows] == [None, 0.5, 0.5, 0]
    np.testing.assert_equal(jaxrl.load(tmp_path, env=env).history, history)


@pytest.mark.parametrize("kind", ["subprocesses", *AutoresetMode])
def test_every_kind_of_pool_reports_the_step_before_the_reset(kind):
    class Fresh(Delivery):  # Gymnasium's own same-step reset would lose a dict that is reused.
        def reset(self, **options):
            self.info = {}
            return super().reset()

    factories = [Fresh, lambda: Fresh(3.0)]
    if kind == "subprocesses":
        env = from_gymnasium(factories, processes=2)
    else:
        env = from_gymnasium(lambda: gymnasium.vector.VectorWrapper(SyncVectorEnv(factories, autoreset_mode=kind)))
    history = jaxrl.train(AGENT, env, steps=24, log_every=24, info_keys=["bill.cost"]).history
    episodes = 3 if kind == AutoresetMode.NEXT_STEP else 4
    close(history["info/bill.cost"], [3 * 2 * (1 + episodes) / 2])
    close(history["success_rate"], [1 / episodes])


def test_a_jax_environments_success_rate_is_the_share_of_its_episodes_that_were_paid():
    env = from_jax(Coin(), num_envs=2)
    result = jaxrl.train(AGENT, env, steps=240, log_every=48, info_keys=["cost"])
    assert len(set(result.history["success_rate"])) > 1
    close(result.history["success_rate"], result.history["episode_return"])
    close(result.history["info/cost"], [3] * 5)

    score = jaxrl.evaluate(result.policy, env, episodes=20, info_keys=["cost"])
    assert 0 < score.success_rate == score.mean_return < 1
    close(score.info["is_success"], score.returns)
    close(score.info["cost"], [3] * 20)


def test_the_pure_loop_gives_a_success_rate_where_episodes_ended():
    agent, env = AGENT.replace(rollout_length=2), from_jax(Coin(), num_envs=4)
    _, metrics = jaxrl.run(agent, env, jaxrl.start(KEY, agent, env, steps=48), iterations=6)
    assert np.isnan(metrics["success_rate"]).tolist() == [True, False, False] * 2
    close(metrics["success_rate"], metrics["episode_return"])


def test_recorded_episodes_keep_the_chosen_keys_and_success():
    episodes = jaxrl.data.record(None, from_gymnasium(Delivery), episodes=3, info_keys=["bill.cost"])
    assert [each.info["bill.cost"].tolist() for each in episodes] == [[1, 2, 3], [2, 4, 6], [3, 6, 9]]
    assert episodes.flatten().info["is_success"].tolist() == [False] * 8 + [True]
    assert jaxrl.data.record(None, from_gymnasium(Delivery), episodes=2)[0].info is None


def test_without_is_success_there_is_no_success_rate():
    env = from_gymnasium(Delivery, num_envs=2)
    assert "success_rate" not in jaxrl.train(AGENT, env, steps=12).history
    assert jaxrl.evaluate(RandomPolicy(spec=env.spec), env, episodes=2).success_rate is None


def test_a_key_that_is_absent_or_is_no_number_is_named():
    python, compiled = from_gymnasium(Delivery, num_envs=2), from_jax(Coin(), num_envs=2)
    with pytest.warns(UserWarning, match="info_keys has 'cots'"):
        jaxrl.train(AGENT, python, steps=12, info_keys=["cots"])
    with pytest.raises(TypeError, match=r"one number at info\['note'\]"):
        jaxrl.train(AGENT, python, steps=12, info_keys=["note"])
    with pytest.raises(ValueError, match="'cots'; did you mean 'cost'"):
        jaxrl.data.record(None, compiled, episodes=2, info_keys=["cots"])
    with pytest.raises(TypeError, match=r"one number at info\['pair'\]"):
        jaxrl.data.record(None, compiled, episodes=2, info_keys=["pair"])


def test_merged_rows_weigh_success_by_their_episodes():
    pair = [{"episodes": 1, "success_rate": 1.0, "eval_success_rate": 0.2}]
    pair += [{"episodes": 3, "success_rate": 0.0, "eval_success_rate": 0.6}]
    columns = RunHistory({"step": step + 1} | pair[step % 2] for step in range(2050)).columns()
    close([columns["success_rate"][0], columns["eval_success_rate"][0]], [0.25, 0.6])


def test_a_callbacks_metric_is_kept_also_when_it_stops_the_run(tmp_path):
    def double(report):
        if report.step > 12:
            report.record("doubled", 2 * report.step)

    env, logger = from_gymnasium(Delivery, num_envs=2), Rows()
    options = {"steps": 48, "log_every": 12, "out": tmp_path, "loggers": [logger]}
    jaxrl.train(AGENT, env, callbacks=[stop_at(24), double], **options)
    assert [row.get("doubled") for row in logger.rows] == [None, 48]
    close(jaxrl.train(AGENT, env, callbacks=[double], **options).history["doubled"], [np.nan, 48, 72, 96])
    with open(tmp_path / "metrics.csv") as file:
        assert [row["doubled"] for row in csv.DictReader(file)] == ["nan", "48.0", "72.0", "96.0"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("step", 1, "already"), ("a", [1, 2], "one number"), ("a", "1", "one number"), (" a", 1, "no space")],
)
def test_a_bad_metric_is_refused(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.training.Report(step=1, metrics={"step": 1}, learner=None, policy=None).record(name, value)


class ReadsCost(Recorder):
    def learn(self, key, state, rollout, progress):
        cost = rollout.info["bill"]["cost"]
        return state, {"total": cost.sum(), "second": cost[1, -1]}


@pytest.mark.parametrize("kind", ["instances", "subprocesses", AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_each_steps_info_reaches_learn(kind):
    """Five steps cost 1, 2, 3, 2 and 4 times the price. In next-step mode the fourth only resets."""
    factories = [Delivery, lambda: Delivery(3.0)]
    if isinstance(kind, AutoresetMode):
        env = from_gymnasium(lambda: gymnasium.vector.VectorWrapper(SyncVectorEnv(factories, autoreset_mode=kind)))
    else:
        env = from_gymnasium(factories, processes=int(kind == "subprocesses"))
    history = jaxrl.train(ReadsCost(), env, steps=10, info_keys=["bill.cost"]).history
    close([history["total"][0], history["second"][0]], [4 * (8 if kind == AutoresetMode.NEXT_STEP else 12), 6])
