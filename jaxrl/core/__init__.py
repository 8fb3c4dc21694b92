"""What every other part builds on: records, protocols, argument checks and space descriptions."""
