"""What a run's folder keeps of objects and of the user's code, so that a change to them can be noticed."""

from jaxrl.storage.fingerprint.describing import Json, Table, describe, differences, fields_of, is_custom
from jaxrl.storage.fingerprint.fingerprint import Fingerprint

__all__ = ["Fingerprint", "Json", "Table", "describe", "differences", "fields_of", "is_custom"]
