"""Policies as files that run without jaxrl."""
