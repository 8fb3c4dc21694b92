"""Evaluating, exporting and plotting what was trained."""
