"""What one would write by hand: single loops in JAX and optax, with no checks and no metrics."""
