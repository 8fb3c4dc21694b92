"""What `help` says of agents and losses."""

import dataclasses
import inspect
import pydoc
import re

import jaxrl


def test_help_explains_each_hyperparameter_of_each_agent():
    for agent in jaxrl.agents.BUILT_IN:
        explained = re.findall(r"^ \|      (\w+): \w", pydoc.plaintext.document(agent), re.MULTILINE)
        assert {field.name for field in dataclasses.fields(agent) if field.init} <= set(explained), agent


def test_each_agent_and_loss_links_its_paper():
    losses = filter(inspect.isfunction, (getattr(jaxrl.losses, name) for name in jaxrl.losses.__all__))
    for each in (*jaxrl.agents.BUILT_IN, *losses):
        assert re.search(r"References:\n.*https?://", each.__doc__, re.DOTALL), each
