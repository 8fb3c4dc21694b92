"""The public names."""

from tests.api import surface


def test_no_public_name_comes_or_goes_by_accident():
    assert surface.names() == surface.NAMES.read_text().split(), "if it is meant: python -m tests.api.surface"


def test_every_public_object_has_a_docstring():
    objects = {f"{module}.{name}": each for module, named in surface.modules() for name, each in named.items()}
    objects = {path: each for path, each in objects.items() if not surface.is_alias(path.split(".")[-1], each)}
    # A dataclass without one is given its signature.
    assert [name for name, each in objects.items() if (each.__doc__ or "").startswith(f"{each.__name__}(")] == []
    assert [name for name, each in objects.items() if not each.__doc__] == []
