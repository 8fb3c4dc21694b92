"""Many runs: sweeps, comparisons and tuning."""
