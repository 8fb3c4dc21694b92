"""`init=`: starting a run from an earlier one."""
