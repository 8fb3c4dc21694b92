"""Training on recorded episodes. Values follow from arithmetic with gamma = 0.5."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple

import jaxrl
from jaxrl import data, losses, replay, schedules
from jaxrl.data import Dataset, Episode
from jaxrl.data.conforming import conform
from jaxrl.envs import from_gymnasium, from_jax
from tests.agents.cases import CASES, PRIORITIZED, over
from tests.cli.test_commands import jaxrl as command
from tests.data.cases import NESTED, drawn
from tests.helpers import KEY, Count, assert_identical, close, contents, stop_at
from tests.host.python_envs import Counter
from tests.replay.test_transitions import draw

SMALL = {"hidden": (32,), "batch_size": 64, "learning_rate": schedules.Linear(start=1e-2, end=0.0)}
BC, MARWIL = jaxrl.BC(**SMALL), jaxrl.MARWIL(**SMALL, gamma=0.5)
STARTS = np.array([[1.0, 0.0], [-1.0, 0.0]])
shared = pytest.mark.xdist_group("offline")


def recorded(case, **probe):
    return data.record(None, case.env(**probe), episodes=512)


def test_marwils_losses_follow_the_paper():
    def policy(log_probs, advantages, beta=1.0):
        return losses.marwil_policy(log_probs=log_probs, advantages=advantages, beta=beta, scale=2.0)

    log_probs, advantages = jnp.array([-1.0, -2.0, -3.0]), jnp.array([2.0, -4.0, 1e4])
    close(policy(log_probs, advantages), [np.e, 2 * np.exp(-2), 60])
    close(policy(log_probs, advantages, beta=0.0), [1, 2, 3])
    slopes = jax.grad(lambda *given: policy(*given).sum(), (0, 1))(log_probs, advantages)
    close(np.stack(slopes), [[-np.e, -np.exp(-2), -20], [0, 0, 0]])
    assert jax.value_and_grad(lambda v, r: losses.marwil_value(values=v, targets=r), (0, 1))(1.0, 4.0) == (4.5, (-3, 0))


def test_marwil_takes_returns_to_the_episodes_end_and_its_scale_from_the_first_batch():
    ended = Episode(obs=[0, 1, 2], actions=[0, 0], rewards=[1, 2], terminated=True)
    batch = MARWIL.make_batch(Dataset([ended, Episode(obs=[3, 4, 5], actions=[0, 0], rewards=[4, 8])]).flatten())
    close(np.stack([batch.rewards, batch.discounts, batch.next_obs]), [[2, 2, 8, 8], [0, 0, 0.25, 0.5], [2, 2, 5, 5]])
    learner = MARWIL.init_learner(KEY, jaxrl.Spec(observation_space=Discrete(6), action_space=Discrete(2)))
    values = np.asarray(MARWIL.value(learner, np.arange(6)))
    advantages = np.array([2, 2, 8 + values[5] / 4, 8 + values[5] / 2]) - values[[0, 1, 3, 4]]
    close(jax.jit(MARWIL.update)(KEY, learner, batch)[1].metrics["advantage_scale"], np.sqrt(np.mean(advantages**2)))


def test_marwil_scales_returns_without_clipping_them():
    agent, spec = MARWIL.replace(normalize_rewards=True), from_jax(Count()).spec
    batch = agent.make_batch(
        Dataset([Episode(obs=[[0.0]] * 2, actions=[0], rewards=[1000], terminated=True)]).flatten()
    )
    close(jax.jit(agent.update)(KEY, agent.init_learner(KEY, spec), batch)[1].metrics["advantage_scale"], 1000.0)


def test_observations_that_rllib_flattened_are_restored():
    spec = jaxrl.Spec(observation_space=Tuple([Discrete(2), Discrete(3, start=1)]), action_space=Discrete(2))
    steps = conform(data.Steps(obs=[[0.0, 1, 1, 0, 0]], actions=[0], next_obs=[[1.0, 0, 0, 0, 1]]), spec)
    assert jax.tree.map(list, (steps.obs, steps.next_obs)) == (([1], [1]), ([0], [3]))


@pytest.mark.parametrize("name", ["ppo", "ppo-discrete"])
def test_marwil_prefers_the_actions_that_did_better_and_bootstraps_a_cut_off_episode(name):
    episodes = recorded(CASES[name], truncates=1.0, base=0.5, by_sign=0.5, by_match=0.2)
    result = jaxrl.train_offline(MARWIL, episodes, steps=600)
    close(MARWIL.value(result.state.learner, STARTS), [4 / 3, 2 / 3], 0.06)
    chosen = result.policy(STARTS).ravel()
    assert chosen[0] - chosen[1] >= 1


@shared
def test_cloning_reproduces_nested_actions_with_no_rewards():
    episodes = drawn(NESTED, rewards=False)
    result = jaxrl.train_offline(BC, episodes, steps=500)
    jax.tree.map(lambda a, b: close(a, b, 0.05), result.policy(episodes.flatten().obs), episodes.flatten().actions)
    assert list(result.history) == ["step", "actor_grad_norm", "actor_loss", "entropy"]


RECURRENT = CASES["dqn"].agent.replace(memory="gru", memory_size=8, sequence_length=2, burn_in=1)
WRITING = jaxrl.MemoryDDPG(hidden=(32,), memory_size=2, sequence_length=2, batch_size=32, gamma=0.5, tau=0.1)


@over({"dqn": CASES["dqn"], "td3": CASES["td3"], "sac-prioritized": PRIORITIZED["sac-prioritized"]})
def test_an_off_policy_agent_learns_values_and_resumes_bit_for_bit(case, tmp_path):
    episodes, options = recorded(case, truncates=1.0, base=0.5, by_sign=0.5), {"steps": 1000, "log_every": 250}
    whole = jaxrl.train_offline(case.agent, episodes, **options)
    close(case.agent.value(whole.state.learner, STARTS), [4 / 3, 2 / 3], 0.03)
    assert whole.agent.make_buffer().size(whole.state.agent.replay) == 512 - 51
    jaxrl.train_offline(case.agent, episodes, **options, out=tmp_path, checkpoint_every=300, callbacks=[stop_at(750)])
    shutil.rmtree(tmp_path / "checkpoints" / "750")
    jaxrl.train_offline(case.agent, episodes, **options, out=tmp_path)
    assert_identical(*((each.state, each.history, each.policy) for each in (jaxrl.load(tmp_path), whole)))


@pytest.mark.parametrize(("agent", "name"), [(RECURRENT, "dqn"), (WRITING, "ddpg")], ids=["recurrent", "memory-ddpg"])
def test_an_agent_with_memory_learns_from_episodes_that_have_none(agent, name):
    case = CASES[name]
    result = jaxrl.train_offline(agent, recorded(case, by_match=1.0, length=2.0), steps=600, log_every=600)
    assert jaxrl.evaluate(result.policy, case.env(by_match=1.0, length=2.0)).mean_return > 0.9


@shared
def test_validation_losses_come_from_the_held_out_episodes_and_change_nothing():
    def always(action):
        return Dataset([Episode(obs=[[0.0]] * 2, actions=[action])], spec=from_jax(Count()).spec)

    plain, checked = (jaxrl.train_offline(BC, always(0), steps=100, validation=held) for held in (None, always(1)))
    assert_identical(plain.policy, checked.policy)
    chance = checked.policy.replace(rule=jaxrl.agents.rules.Sample()).act(KEY, None, np.zeros((1, 1))).extras
    close(checked.history["validation_actor_loss"][-1], -chance["distribution"].log_prob(np.ones(1, int))[0], 1e-4)
    assert checked.history["actor_loss"][-1] < 0.1 < 2 < checked.history["validation_actor_loss"][-1]


@shared
def test_the_command_trains_evaluates_plots_and_refuses_other_data(tmp_path, capsys):
    env, folder = jaxrl.make("CartPole-v1"), tmp_path / "run"
    episodes = data.record(lambda obs: int(obs @ [0.1, 0.5, 3, 1.5] > 0), env, episodes=8)
    for name, part in (("a.json", episodes), ("a.npz", episodes), ("b.npz", episodes[:3])):
        data.save(tmp_path / name, part)
    flags = f"--task CartPole-v1 --steps 1500 --hidden 32 --validation 0.25 --eval-every 500 --out {folder}"
    status, out, _ = command(capsys, f"train-offline bc {tmp_path / 'a.json'} {flags}")
    assert status == 0
    assert "validation_actor_loss" in out
    assert jaxrl.load(folder).history["eval_return"][-1] > 400
    assert float(command(capsys, f"eval {folder}")[1].split()[2]) > 400
    assert command(capsys, f"plot {folder} --out {tmp_path / 'curve.png'}")[0] == 0
    before = contents(folder)
    assert command(capsys, f"train-offline bc {tmp_path / 'a.npz'} {flags}")[0] == 0
    assert (
        "share.episodes is 6 there, but 3 here" in command(capsys, f"train-offline bc {tmp_path / 'b.npz'} {flags}")[2]
    )
    assert contents(folder) == before
    assert "use train_offline" in command(capsys, "train bc CartPole-v1")[2]


@shared
def test_unknown_spaces_are_guessed_aloud_and_stray_actions_are_clipped_aloud():
    episodes = [Episode(obs=[[0.0], [1.0], [2.0]], actions=[[-3.0], [1.0]])]
    with pytest.warns(UserWarning, match=r"taken to be Box\(-inf, inf, \(1,\), float32\) and Box\(-3.0, 1.0"):
        jaxrl.train_offline(BC, episodes, steps=1)
    narrow = jaxrl.Spec(observation_space=Box(-np.inf, np.inf, (1,)), action_space=Box(-1.0, 1.0, (1,)))
    with pytest.warns(UserWarning, match="actions go beyond .* clipped"):
        jaxrl.train_offline(BC, Dataset(episodes, spec=narrow), steps=1)


COUNT = from_jax(Count(), num_envs=2, max_episode_steps=2)
RECORDED = Dataset([Episode(obs=[[7.0], [8.0], [9.0]], actions=[0, 1], rewards=[5.0, 6.0])] * 3, spec=COUNT.spec)
DQN = jaxrl.DQN(hidden=(), warmup_steps=2, buffer_size=20, batch_size=4, normalize_observations=True)


@shared
@pytest.mark.parametrize("env", [COUNT, from_gymnasium(Counter, num_envs=2)], ids=["jax", "python"])
def test_prefill_comes_before_the_warm_up_and_must_be_the_same_on_a_resume(env, tmp_path):
    state = jaxrl.train(DQN, env, steps=4, prefill=RECORDED, out=tmp_path).state
    found = draw(replay.TransitionBuffer(capacity=20), state.agent.replay).data
    assert set(zip(found.obs.ravel().tolist(), found.next_obs.ravel().tolist(), strict=True)) == {
        (7, 8),
        (8, 9),
        (0, 1),
        (1, 2),
    }
    close(state.learner.normalizers.obs_stats.mean, [4.7])
    assert state.steps == 4
    with pytest.raises(ValueError, match="prefill"):
        jaxrl.train(DQN, env, steps=4, out=tmp_path)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jaxrl.train(jaxrl.PPO(), COUNT, steps=1, prefill=RECORDED), "PPO has none"),
        (lambda: jaxrl.train(DQN.replace(buffer_size=10), COUNT, steps=1, prefill=RECORDED), "buffer_size of 12"),
        (lambda: jaxrl.train(DQN, jaxrl.make("CartPole-v1"), steps=1, prefill=RECORDED), r"obs has shape \(6, 1\)"),
        (lambda: jaxrl.train(DQN, COUNT, steps=1, prefill="a.npz"), r"jaxrl.data.load\(path\)"),
        (lambda: jaxrl.train_offline(jaxrl.PPO(), RECORDED, steps=1), "or an off-policy agent"),
        (lambda: jaxrl.train_offline(MARWIL, drawn(NESTED, rewards=False), steps=1), "needs rewards"),
        (lambda: jaxrl.train_offline(DQN, drawn(NESTED, rewards=False), steps=1), "needs rewards"),
        (lambda: jaxrl.train_offline(BC, RECORDED, steps=1, eval_every=1, stop_return=1), "needs env"),
        (lambda: jaxrl.train_offline(BC, RECORDED, steps=1, validation=1), "below 1"),
        (lambda: jaxrl.train_offline(BC, [Episode(obs=[[0], [0]], actions=[2])], steps=1, env=COUNT), "holds 2"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@shared
def test_divergence_names_its_quantity():
    with pytest.raises(jaxrl.TrainingError, match="loss became NaN"):
        jaxrl.train_offline(MARWIL.replace(learning_rate=schedules.Linear(start=1e30, end=1e30)), RECORDED, steps=50)
