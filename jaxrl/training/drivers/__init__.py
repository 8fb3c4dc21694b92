"""The ways of moving runs on. Each module has a `driving` for `conducting.conduct`."""
