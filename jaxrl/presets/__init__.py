"""Tuned settings, and the config files that override them."""

from jaxrl.presets.config import Config, load, names

__all__ = ["Config", "load", "names"]
