"""Short versions of benchmarks/discovery.py: skills, teams, adaptation and parameter noise."""

import jaxrl
from benchmarks import probes


def trained(algorithm, task, **overrides):
    config = jaxrl.presets.load(algorithm, task, overrides=overrides)
    return jaxrl.train(config.agent, config.env, steps=config.options["steps"], progress=False)


def test_skills_can_be_told_apart_and_planned_with():
    result = trained("dads", "PointGoal-v0")
    assert probes.told_apart(result, episodes=20) >= 0.9
    assert probes.goals_reached(result, count=10) >= 0.7


def test_maddpg_closes_half_of_the_gap_with_discrete_actions():
    result = trained("maddpg", "Spread-v0", steps=100_000, num_envs=32, task_settings={"members": 2, "discrete": True})
    random, scripted = probes.spread_bounds(result.env, episodes=100)
    assert jaxrl.evaluate(result.policy, result.env, seed=1000).mean_return > (random + scripted) / 2


def test_one_step_takes_mamls_policy_most_of_the_way_to_a_new_goal():
    result = trained("maml", "PointGoal-v0", steps=600_000)
    before, after = (probes.adapted_return(result.agent, result.state.learner, inner_steps=n, goals=20) for n in (0, 1))
    assert before < -10  # Standing still earns -13.
    assert after > -4
    assert result.history["return_after"][-1] > result.history["return_after"][0] + 3


def test_maml_keeps_trying_the_arms_that_training_on_all_tasks_gives_up():
    assert probes.safe_arm_return(inner_steps=1) == 1
    assert probes.safe_arm_return(inner_steps=0) < 0.9


def test_parameter_noise_finds_the_far_end_of_the_chain():
    result = trained("dqn", "Chain-v0")
    assert jaxrl.evaluate(result.policy, result.env, episodes=1).mean_return == 11
