"""Gather the site's sources in build/manual: these pages, the README, the changelog, and the API reference."""

import inspect
import re
import shutil
from pathlib import Path

import yaml

from tests.api import surface

ROOT = Path(__file__).parents[1]
SOURCES = ROOT / "build/manual"


def main():
    shutil.rmtree(SOURCES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", SOURCES, ignore=shutil.ignore_patterns("*.py", "*.yml", "__pycache__"))
    (SOURCES / "reference").mkdir()
    pages = {f"reference/{module}.md": reference(module, objects) for module, objects in surface.modules()}
    for name, content in (
        pages | {"index.md": from_root("README.md"), "changelog.md": from_root("CHANGELOG.md")}
    ).items():
        (SOURCES / name).write_text(content, "utf-8")
    config = yaml.safe_load((ROOT / "docs/site.yml").read_text("utf-8"))
    config["nav"].append({"API": list(pages)})
    (ROOT / "mkdocs.yml").write_text(yaml.safe_dump(config), "utf-8")


def from_root(name):
    """A link to a file outside the manual becomes its text."""
    text = (ROOT / name).read_text("utf-8").replace("](CHANGELOG.md", "](docs/changelog.md")
    text = re.sub(r"\[([^\]]*)\]\((?!docs/|https:|#)[^)]*\)", r"\1", text)
    return text.replace("](docs/", "](")


def reference(module, objects):
    lines = [f"# {module}", f"::: {module}\n    options: {{members: false, show_root_heading: false}}"]
    elsewhere = [name for name in objects if module == "jaxrl" and surface.home_of(name)]
    if elsewhere:
        links = ", ".join(f"[`{name}`][{objects[name].__module__}.{name}]" for name in elsewhere)
        lines.append(f"These are in `jaxrl` too, and are described with their own modules: {links}.")
    for name, value in objects.items():
        if name in elsewhere:
            continue
        if surface.is_alias(name, value):
            lines.append(f"`{name}` is a type alias.")
            continue
        options = {"members": [], "merge_init_into_class": inspect.isclass(value) and surface.is_made_by_users(value)}
        if inspect.isclass(value):  # The signature has the fields, unless it is private.
            fields = getattr(value, "__dataclass_fields__", ()) if options["merge_init_into_class"] else ()
            options["members"] = [member for member in surface.members(value) if member not in fields]
        lines.append(f"::: {value.__module__}.{name}\n    options: {options}")
    return "\n\n".join(lines)


if __name__ == "__main__":
    main()
