"""Logs as tables, with a row for each step and columns that the caller names."""
