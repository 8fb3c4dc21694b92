"""The manual's tables that come from the code and the tests. To write them again: python -m tests.write_docs"""

import dataclasses
import itertools
import re
from collections import defaultdict
from pathlib import Path

import jaxrl
from jaxrl.agents.settings import config_text
from jaxrl.agents.settings.hyperparameters import settings_of
from jaxrl.agents.settings.standard import STANDARD
from tests.agents.abilities import ABILITIES, AXES

_BLOCK = re.compile(r"(<!-- generated: (\w+) ?(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_KINDS = {name: getattr(jaxrl, name) for name in ABILITIES}
_DEFAULTS = {
    name: {field.name: getattr(kind(), field.name) for field in dataclasses.fields(kind) if field.init}
    for name, kind in _KINDS.items()
}
_PARENTS = {name: kind.__base__.__name__ for name, kind in _KINDS.items() if kind.__base__ in _KINDS.values()}
_PARENTS |= dict.fromkeys(("TQC", "CrossQ", "XQC"), "SAC")
# A setting of more than this many agents, variants aside, is described once, with the shared ones.
_MOST_OWNERS = 4
_FOR_OLD_RUNS = ("scale_bytes", "normalize_integers")


def regenerated(page):
    def block(match):
        return f"{match[1]}\n{_TABLES[match[2]](*match[3].split())}\n\n{match[4]}"

    return _BLOCK.sub(block, page)


def abilities():
    """Agents that work with the same things share a row."""
    rows = defaultdict(list)
    for name, able in ABILITIES.items():
        actions, memory, sampler, source = ([value for value in axis if value in able] for axis in AXES.values())
        assert (len(memory), len(sampler)) in itertools.product((0, 2), repeat=2), "one mark stands for both"
        actions = ["any"] if len(actions) == len(AXES["actions"]) else actions
        rows[", ".join(actions), "✓" * bool(memory), "✓" * bool(sampler), ", ".join(source)].append(name)
    header = ["Agents", "Actions", "`memory`", "Replay", "Learns from"]
    return _table(header, [[", ".join(names), *cells] for cells, names in rows.items()])


def own_settings(*agents):
    fields = dict.fromkeys(setting for name in agents for setting in _DEFAULTS[name])
    rows = [_row(name, agents) for name in fields if not _is_shared(name) and _is_new(name, agents)]
    return _table(["Setting", "Meaning", "Default"], rows)


def shared_settings(*agents):
    rows = [
        [
            f"`{name}`",
            STANDARD[name].help,
            *(f"`{text}`" if (text := _default(agent, name)) else "" for agent in agents),
        ]
        for name in STANDARD
        if _is_shared(name) and name not in _FOR_OLD_RUNS
    ]
    return _table(["Setting", "Meaning", *agents], rows)


def _default(agent, setting):
    """As a flag takes it, without the arguments of a schedule that need not be written."""
    if setting not in _DEFAULTS[agent]:
        return None
    return re.sub(r", begin=0\.0\b|, until=1\.0\b", "", config_text.write(_DEFAULTS[agent][setting]))


def _is_new(setting, agents):
    """A variant's page leaves its parent's settings to the parent's."""
    return any(_PARENTS.get(name) in (None, *agents) or setting not in _DEFAULTS[_PARENTS[name]] for name in agents)


def _is_shared(setting):
    owners = [name for name, defaults in _DEFAULTS.items() if setting in defaults and name not in _PARENTS]
    return len(owners) > _MOST_OWNERS or setting in settings_of(jaxrl.agents.OffPolicyAgent)


def _row(setting, agents):
    """The default is followed by the agents that have it, unless all of these do. An agent stands for its variants."""
    having = defaultdict(list)
    written = {name: _default(name, setting) for name in agents if setting in _DEFAULTS[name]}
    for name, value in written.items():
        if written.get(_PARENTS.get(name)) != value:
            having[value].append(name)
    groups = sorted(having.items(), key=lambda group: -sum(_PARENTS.get(name) not in agents for name in group[1]))
    if all(name in written for name in agents if _PARENTS.get(name) not in agents):
        groups[0] = groups[0][0], []
    defaults = "; ".join(f"`{value}`" + f" for {', '.join(names)}" * bool(names) for value, names in groups)
    declared = settings_of(_KINDS[next(iter(written))])[setting]
    return [f"`{setting}`", declared.help, defaults]


def _table(header, rows):
    first, *rest = (f"| {' | '.join(cells)} |".replace("|  ", "| ") for cells in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *rest])


_TABLES = {"abilities": abilities, "settings": own_settings, "shared": shared_settings}

if __name__ == "__main__":
    for path in Path(__file__).parents[1].glob("docs/*.md"):
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
