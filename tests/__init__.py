"""A regular package, or the one named tests that Pgx installs would hide it from subprocesses."""
