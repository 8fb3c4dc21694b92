"""Discovering skills without rewards, and planning with them."""
