"""Agents for teams."""
