"""Recognising an array without importing JAX."""

import sys
from typing import TypeGuard

import numpy as np


def is_array(value: object) -> TypeGuard[np.ndarray]:
    """Of NumPy or of JAX, which has made none unless it has been imported."""
    return isinstance(value, (np.ndarray, getattr(sys.modules.get("jax"), "Array", np.ndarray)))
