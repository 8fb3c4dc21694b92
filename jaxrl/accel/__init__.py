"""Making compiled programs quick and fitting them in memory. The native code is in `kernels`."""
