"""MkDocs hooks for the pages that are not files: the README as the home page, and the API reference."""

import inspect
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.api import surface  # noqa: E402


def on_config(config):
    config.nav.append({"API": [f"reference/{module}.md" for module, _ in surface.modules()]})


def on_files(files, config):
    pages = {f"reference/{module}.md": reference(module, objects) for module, objects in surface.modules()}
    for name, content in (pages | {"index.md": home()}).items():
        files.append(File.generated(config, name, content=content))


def home():
    """A link to a file outside the manual becomes its text."""
    text = re.sub(r"\[([^\]]*)\]\((?!docs/|https:|#)[^)]*\)", r"\1", (ROOT / "README.md").read_text("utf-8"))
    return text.replace("](docs/", "](")


def reference(module, objects):
    lines = [f"# {module}", f"::: {module}\n    options: {{members: false, show_root_heading: false}}"]
    for name, value in objects.items():
        if module == "jaxrl" and (path := surface.home_of(name)):
            lines.append(f"`jaxrl.{name}` is [`{path}`][{value.__module__}.{name}].")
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
