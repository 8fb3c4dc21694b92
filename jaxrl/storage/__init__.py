"""Run folders. Nothing in one is pickled, and nothing that one names is imported or called."""
