"""Collecting rollouts on Ray."""
