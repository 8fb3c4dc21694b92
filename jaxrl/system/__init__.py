"""The process and its machine: files, cores, optional packages and the user's own code."""
