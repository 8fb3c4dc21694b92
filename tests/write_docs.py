"""The manual's tables that come from the code and the tests. To write them again: python -m tests.write_docs"""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

import jaxrl
from jaxrl.agents.common import config_text
from jaxrl.agents.common.hyperparameters import STANDARD, settings_of
from tests.agents.abilities import ABILITIES, AXES

_BLOCK = re.compile(r"(<!-- generated: (\w+) ?(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_DEFAULTS = {name: vars(getattr(jaxrl, name)()) for name in ABILITIES}
# A setting of more than this many agents is described once, with the shared ones.
_MOST_OWNERS = 4


def regenerated(page):
    def block(match):
        return f"{match[1]}\n{_TABLES[match[2]](*match[3].split())}\n\n{match[4]}"

    return _BLOCK.sub(block, page)


def abilities(*axes):
    columns = [value for axis in axes for value in AXES[axis]]
    rows = [[f"`{name}`", *("✓" * (column in able) for column in columns)] for name, able in ABILITIES.items()]
    return _table(["Agent", *columns], rows)


def own_settings(*agents):
    fields = dict.fromkeys(field.name for name in agents for field in dataclasses.fields(getattr(jaxrl, name)))
    rows = [_row(name, agents) for name in fields if len(_owners(name)) <= _MOST_OWNERS]
    return _table(["Setting", "Meaning", "Default"], rows)


def shared_settings():
    shared = [name for name in STANDARD if len(_owners(name)) > _MOST_OWNERS]
    return _table(["Setting", "Meaning", "Default"], [_row(name, ABILITIES) for name in shared])


def _owners(setting):
    return [name for name, defaults in _DEFAULTS.items() if setting in defaults]


def _row(setting, agents):
    """The default is followed by the agents that have it, unless that is all of these."""
    having = defaultdict(list)
    for name in (name for name in agents if setting in _DEFAULTS[name]):
        having[config_text.write(_DEFAULTS[name][setting])].append(name)
    groups = sorted(having.items(), key=lambda group: -len(group[1]))
    if len(_owners(setting)) == len(ABILITIES) or len(groups[0][1]) == len(agents):
        groups[0] = groups[0][0], []
    defaults = "; ".join(f"`{value}`" + f" for {', '.join(names)}" * bool(names) for value, names in groups)
    declared = settings_of(getattr(jaxrl, next(name for name in agents if setting in _DEFAULTS[name])))[setting]
    return [f"`{setting}`", declared.help, defaults]


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


_TABLES = {"abilities": abilities, "settings": own_settings, "shared": shared_settings}

if __name__ == "__main__":
    for path in Path(__file__).parents[1].glob("docs/*.md"):
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
