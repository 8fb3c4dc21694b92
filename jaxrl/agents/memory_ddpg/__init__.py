"""DDPG with memory states that the policy writes."""
