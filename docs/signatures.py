"""A Griffe extension that tidies what inspecting the package gives, for the API reference."""

import dataclasses

import griffe


class Tidy(griffe.Extension):
    def on_function(self, *, func, **_):
        for parameter in list(func.parameters):
            parameter.annotation = None  # Aliases come spelt out, and the docstrings give the shapes.
            if parameter.default == repr(dataclasses.MISSING):
                parameter.default = "MISSING"
        # flax adds arguments of its own.
        if func.name == "__init__" and "parent" in func.parameters:
            del func.parameters["parent"], func.parameters["name"]

    def on_attribute(self, *, attr, **_):
        if "property" not in attr.labels:
            attr.docstring = None  # It is that of the value's type.

    def on_object(self, *, obj, **_):
        if obj.docstring:  # Only under this heading is a doctest shown as code.
            obj.docstring.value = obj.docstring.value.replace("Example:\n", "Examples:\n")
