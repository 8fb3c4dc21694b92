"""What every other part builds on: records, rollouts, type aliases and argument checks."""
