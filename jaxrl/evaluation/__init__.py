"""Scoring policies, and the statistics of scores."""
