"""The ways of moving runs on. Each module has a `open_driver` for `conducting.run_to_end`."""
