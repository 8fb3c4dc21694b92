"""Declaring hyperparameters, and reading them from text."""
