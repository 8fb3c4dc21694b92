"""What a resume compares, what it accepts, and what sweeps and comparisons put into one table."""

import inspect
import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.interfaces.run_options import OPTIONS
from jaxrl.schedules import Linear
from tests.helpers import RAW, Count, assert_identical, close, contents, differ, stop_at
from tests.saving.small_run import AGENT, ENV, shared, train

pytestmark = shared
CURRICULUM = {"gravity": Linear(start=5, end=20)}


def paying(amount):
    """Every episode returns `2 * amount`, which only the task's code knows."""
    source = f"""
class Paying(Count):
    observation_space = ENV.observation_space
    def reset(self, key):
        return 0, jnp.zeros(4)
    def step(self, key, state, action):
        return state + 1, Step(obs=jnp.zeros(4), reward={amount}, terminated=state == 1)
"""
    exec(source, names := {"Count": Count, "ENV": ENV, "jnp": jnp, "Step": jaxrl.envs.Step, "__name__": __name__})
    return jaxrl.envs.from_jax(names["Paying"](), max_episode_steps=9)


RICH, POOR = paying(10.0), paying(1.0)


def sweep(out, agent=AGENT, env=ENV, **options):
    return jaxrl.sweep(agent, env, out=out, **{"steps": 40, "seeds": 2, "log_every": 20} | options)


@pytest.mark.parametrize("function", ["train", "train_offline", "sweep", "compare", "tune"])
def test_each_function_takes_the_options_that_are_declared_for_it(function):
    taken = inspect.signature(getattr(jaxrl, function)).parameters.keys() & OPTIONS.keys()
    assert taken == {name for name, declared in OPTIONS.items() if function in declared.functions}


@pytest.mark.parametrize("steps", [60, 100], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"curriculum": None}, "curriculum is {'gravity': .* there, but None here"),
        ({"curriculum": {"gravity": Linear(start=50, end=60)}}, "curriculum.gravity is"),
        ({"log_every": 10}, "log_every is 20 there, but 10 here"),
        ({"precision": "bfloat16"}, "give the call precision=None"),
    ],
)
def test_an_option_that_changes_what_is_learned_must_stay(tmp_path, steps, change, message):
    train(tmp_path, steps=steps, curriculum=CURRICULUM, callbacks=[stop_at(60)])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **{"steps": steps, "curriculum": CURRICULUM, "accept_changes": True} | change)
    assert contents(tmp_path) == before


def test_edited_code_is_refused_until_it_is_accepted_and_then_the_best_score_starts_afresh(tmp_path):
    train(tmp_path, env=RICH, eval_every=20, callbacks=[stop_at(60)])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"Paying\.step changed.*accept_changes=True"):
        train(tmp_path, env=POOR, eval_every=20)
    assert contents(tmp_path) == before
    result = train(tmp_path, env=POOR, eval_every=20, accept_changes=True)
    assert result.history["eval_return"].tolist() == [20, 20, 2, 2, 2]
    assert np.load(tmp_path / "best.npz")["score"] == 2
    assert (tmp_path / "best.npz.superseded").read_bytes() == before[tmp_path / "best.npz"]
    assert_identical(train(tmp_path, env=POOR, eval_every=20).history, result.history)
    with pytest.raises(ValueError, match=r"Paying\.step changed"):
        train(tmp_path, env=RICH)


def test_another_evaluation_environment_is_such_a_change_also_after_a_call_without_one(tmp_path):
    train(tmp_path, env=RICH, eval_every=20, eval_env=POOR, callbacks=[stop_at(40)])
    train(tmp_path, env=RICH, callbacks=[stop_at(60)])
    with pytest.raises(ValueError, match=r"in eval_env, Paying\.step changed"):
        train(tmp_path, env=RICH, eval_every=20)
    assert train(tmp_path, env=RICH, eval_every=20, eval_env=POOR).history["eval_return"][-1] == 2


def test_a_finished_run_says_that_it_trained_nothing(tmp_path, caplog):
    assert train(tmp_path).new_steps == 100
    assert "nothing" not in caplog.text
    again = train(tmp_path)
    assert (again.new_steps, jaxrl.load(tmp_path).new_steps) == (0, None)
    assert "all from an earlier call" in repr(again)
    assert "was finished at step 100; nothing is trained" in caplog.text


def test_extending_a_run_whose_rate_has_reached_zero_stretches_its_schedules(tmp_path):
    agent = AGENT.replace(learning_rate=Linear(start=0.01, end=0.0), epsilon=Linear(start=1.0, end=0.0))
    first = train(tmp_path / "a", agent)
    with pytest.warns(UserWarning, match="stretched"):
        train(tmp_path / "a", agent, steps=200, callbacks=[stop_at(140)])
    longer = train(tmp_path / "a", agent, steps=200)
    assert differ(longer.state.learner.critic.params, first.state.learner.critic.params)
    close(longer.history["epsilon"][5:], 1 - np.arange(110, 200, 20) / 200, 0.01)
    assert json.loads((tmp_path / "a/settings.json").read_text())["record"]["horizon"] == 200

    for name, rate in {"b": Linear(start=0.01, end=0.0, until=0.5), "c": optax.linear_schedule(0.01, 0, 50)}.items():
        train(tmp_path / name, agent.replace(learning_rate=rate))
        with pytest.raises(ValueError, match=r"learning_rate has reached 0.*init="):
            train(tmp_path / name, agent.replace(learning_rate=rate), steps=150)


def test_a_sweep_or_a_comparison_never_mixes_lengths(tmp_path):
    sweep(tmp_path / "a")
    jaxrl.compare({"old": AGENT}, {"task": ENV}, steps=40, seeds=2, out=tmp_path / "b")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="different lengths; pass steps=40"):
        sweep(tmp_path / "a", steps=20, seeds=3)
    with pytest.raises(ValueError, match="different lengths; pass stop_return=None"):
        sweep(tmp_path / "a", seeds=3, eval_every=20, stop_return=1)
    with pytest.raises(ValueError, match=r"old on task: .*different lengths"):
        jaxrl.compare({"new": AGENT, "old": AGENT}, {"task": ENV}, steps=20, seeds=2, out=tmp_path / "b")
    assert contents(tmp_path) == before

    with pytest.warns(UserWarning, match="extending"):
        train(tmp_path / "a/seed=1", seed=1, steps=60, eval_every=60)
    assert np.isnan(jaxrl.load(tmp_path / "a").returns).tolist() == [True, False]


def test_new_members_of_an_extended_sweep_follow_the_schedules_of_the_others(tmp_path):
    agent = AGENT.replace(epsilon=Linear(start=1.0, end=0.0))
    sweep(tmp_path, agent, seeds=1)
    with pytest.warns(UserWarning, match="extending"):
        old, new = sweep(tmp_path, agent, steps=80).history["epsilon"]
    close(new, old)


def test_a_sweep_takes_no_member_that_would_not_be_trained_as_the_others_were(tmp_path):
    annealed = AGENT.replace(learning_rate=Linear(start=0.01, end=0.0), epsilon=Linear(start=1.0, end=0.0))
    sweep(tmp_path / "a", annealed, seeds=1)
    with pytest.raises(ValueError, match="add the members first"):
        sweep(tmp_path / "a", annealed, steps=80)
    with pytest.warns(UserWarning, match="stretched"):
        sweep(tmp_path / "a", annealed, seeds=1, steps=80)
    with pytest.raises(ValueError, match="add the members first"):
        sweep(tmp_path / "a", annealed, steps=80)

    train(tmp_path / "source", callbacks=[stop_at(40)])
    sweep(tmp_path / "b", init=tmp_path / "source", seeds=1)
    train(tmp_path / "source")
    with pytest.raises(ValueError, match="init has changed"):
        sweep(tmp_path / "b", init=tmp_path / "source")

    sweep(tmp_path / "c", seeds=1, stop_return=1, eval_every=20)
    with pytest.raises(ValueError, match="different lengths; pass eval_every=20"):
        sweep(tmp_path / "c", stop_return=1, eval_every=40)


def test_a_sweep_never_mixes_evaluations_and_scores_its_finished_members_again_once_that_is_accepted(tmp_path):
    assert sweep(tmp_path, env=RICH, seeds=1).returns.tolist() == [20]
    for change in ({"eval_env": POOR}, {"env": POOR}, {"eval_episodes": 3}):
        with pytest.raises(ValueError, match="from before a change"):
            sweep(tmp_path, **{"env": RICH} | change)
    assert not (tmp_path / "seed=1").exists()
    assert sweep(tmp_path, env=RICH, eval_env=POOR, accept_changes=True).returns.tolist() == [2, 2]
    assert jaxrl.load(tmp_path, env=RICH).returns.tolist() == [2, 2]
    train(tmp_path / "seed=1", env=RICH, seed=1, steps=40, eval_every=40, accept_changes=True)
    with pytest.raises(ValueError, match="not scored alike"):
        jaxrl.load(tmp_path, env=RICH)


def test_a_callback_stops_its_own_member_and_the_same_call_finishes_it(tmp_path):
    seen = []

    def prune(report):
        seen.append((report.member, report.step))
        if report.member == "seed=0":
            raise jaxrl.StopTraining

    result = sweep(tmp_path, callbacks=[prune])
    assert seen == [("seed=0", 20), ("seed=1", 20), ("seed=1", 40)]
    assert (np.isnan(result.returns).tolist(), result.member(seed=0).steps) == ([True, False], 20)
    assert_identical(sweep(tmp_path).policy(seed=0), sweep(None).policy(seed=0))


def test_each_member_stops_at_its_own_return(tmp_path):
    options = {"steps": 100, "eval_every": 20}
    scores = sweep(None, **options).history["eval_return"]
    target = scores[:, :-1].max()
    rows = [int(np.argmax(each >= target)) if each.max() >= target else 4 for each in scores]
    assert rows[0] != rows[1]
    for result in (sweep(tmp_path, **options, stop_return=target), jaxrl.load(tmp_path)):
        assert [result.member(seed=seed).steps for seed in (0, 1)] == [20 * (row + 1) for row in rows]
        assert result.returns.tolist() == [each[row] for each, row in zip(scores, rows, strict=True)]
    with pytest.raises(ValueError, match="stop_return needs eval_every"):
        sweep(None, stop_return=1)


def test_max_seconds_is_for_the_whole_call_which_then_resumes(tmp_path):
    def study(**options):
        agents = {"near": AGENT.replace(gamma=0.5), "far": AGENT}
        return jaxrl.compare(agents, {"task": ENV}, steps=40, seeds=2, **options)

    first = study(out=tmp_path, max_seconds=1e-6)
    assert [first.sweep(name, "task").member(seed=1).steps for name in first.agents] == [11, 0]
    assert np.isnan(list(first.returns.values())).all()
    assert_identical(
        study(out=tmp_path).sweep("far", "task").policy(seed=1), study().sweep("far", "task").policy(seed=1)
    )


def test_members_start_from_init_and_go_on_once_it_has_gone(tmp_path):
    source = train(tmp_path / "source")
    options = {"init": jaxrl.Init(tmp_path / "source", freeze="critic"), "grid": {"gamma": [0.5, 0.9]}, "seeds": 1}
    sweep(tmp_path / "sweep", **options, callbacks=[stop_at(20)])
    (tmp_path / "source").rename(tmp_path / "moved")
    for member in (sweep(tmp_path / "sweep", **options).member(gamma=gamma) for gamma in (0.5, 0.9)):
        assert (member.steps, member.init_report.frozen) == (40, ("normalizers/observations", "critic"))
        assert_identical(member.policy.params, source.policy.params)


@pytest.mark.parametrize("curriculum", [{"ends_at": 2}, lambda report: {"ends_at": 2 + (report.member == "seed=1")}])
def test_members_follow_a_curriculum(curriculum):
    env = jaxrl.envs.from_jax(Count(ends_at=5))
    lengths = sweep(None, env=env, steps=80, curriculum=curriculum).history["episode_length"][:, -1]
    assert lengths.tolist() == [2, 2 + callable(curriculum)]


def test_members_get_the_prefill_and_report_info_keys():
    class Costly(Count):
        def step(self, key, state, action):
            state, step = super().step(key, state, action)
            return state, step.replace(info={"cost": 7.0})

    env, agent = jaxrl.envs.from_jax(Costly(ends_at=5)), AGENT.replace(**RAW)
    prefill = jaxrl.data.record(
        None, jaxrl.envs.wrappers.transform_reward(env, lambda reward: 1e3 * reward), episodes=2
    )
    study = jaxrl.compare({"a": agent}, {"t": env}, steps=20, seeds=2, prefill={"t": prefill}, info_keys=["cost"])
    history = study.sweep("a", "t").history
    assert history["info/cost"][:, -1].tolist() == [7, 7]
    assert (np.nanmax(history["loss"], axis=-1) > 1e4).all()  # Its own rewards are at most 5.


def test_init_takes_what_an_agent_keeps_beside_its_learner_or_says_that_it_is_fresh(tmp_path):
    class State(jaxrl.agents.ReplayState):
        model: jnp.ndarray

    class ModelBased(jaxrl.DQN):
        def init(self, key, spec):
            return State(**vars(super().init(key, spec)), model=jnp.float32(0))

        def learn(self, key, state, rollout, progress):
            return state.replace(model=state.model + 1), {}

    agent = ModelBased(**vars(AGENT))
    first = train(tmp_path, agent)
    for init, expected in ((first, 180), (tmp_path, 180), (jaxrl.Init(first, skip="model"), 90), (first.policy, 90)):
        second = train(None, agent, init=init)
        assert second.state.agent.model == expected
        assert "model" in (second.init_report.taken if expected == 180 else second.init_report.fresh)
