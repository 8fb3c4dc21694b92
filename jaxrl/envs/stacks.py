"""`envs.StackedBox`, which a Python environment can import without JAX."""

from jaxrl.spaces.plain import StackedBox as StackedBox
