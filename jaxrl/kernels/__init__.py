"""Native CPU kernels for small networks. They are an optimisation: each has a plain JAX form with the same result."""
