"""Environments: the built-in tasks, and the way in for your own."""

import lazy_loader as _lazy_loader

# Names load on first use, so that an environment's worker can import parts of this package without JAX.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
