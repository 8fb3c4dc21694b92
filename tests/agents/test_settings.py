"""How a subclass inherits, changes and takes away settings."""

import jax
import pytest

import jaxrl
from jaxrl.agents import OffPolicyAgent, fixed, standard


def test_a_new_default_keeps_the_check_and_stays_static_with_or_without_an_annotation():
    class Narrow(jaxrl.DQN):
        hidden: tuple[int, ...] = (3,)
        batch_size = 77

    assert (Narrow().hidden, Narrow().batch_size, Narrow(batch_size=5).batch_size) == ((3,), 77, 5)
    assert not {3, 77} & set(jax.tree.leaves(Narrow()))
    with pytest.raises(ValueError, match="batch_size"):
        Narrow(batch_size=0)


def test_a_setting_that_needs_the_agents_help_is_refused_until_it_is_declared():
    class Plain(OffPolicyAgent):
        pass

    class Helpful(Plain):
        critic_only: tuple[str, ...] = standard(())

    assert Plain(batch_size=5).critic_only == ()
    assert not Plain().normalize_observations
    assert Helpful(critic_only="a").critic_only == ("a",)
    with pytest.raises(TypeError, match="critic_only"):
        Plain(critic_only="a")


def test_a_plain_mixin_sets_defaults_too():
    class Tuned:
        max_grad_norm, updates = 1.0, 4

    class Mixed(Tuned, OffPolicyAgent):
        pass

    assert (Mixed().max_grad_norm, Mixed().updates, Mixed(updates=2).updates) == (1.0, 4, 2)


def test_memory_takes_the_settings_that_refine_it_along():
    class Forgetful(jaxrl.SAC):
        memory = fixed(None)

    for name in ("memory", "burn_in", "feed_reward"):
        with pytest.raises(TypeError, match=name):
            Forgetful(**{name: 1})


def test_a_property_takes_the_place_of_a_setting():
    class Derived(jaxrl.DQN):
        @property
        def warmup_steps(self):
            return 2 * self.batch_size

    assert Derived(batch_size=4).warmup_steps == 8
