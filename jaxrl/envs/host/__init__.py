"""Environments that run in Python, outside the compiled program."""
