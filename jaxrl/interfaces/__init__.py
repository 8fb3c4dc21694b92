"""What environments, policies, agents and runs promise one another."""
