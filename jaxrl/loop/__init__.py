"""The pure training loops, which `jit`, `vmap` and `shard_map` can transform."""
