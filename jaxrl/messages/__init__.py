"""The wording of errors about names. It imports no JAX, so that the command line can answer quickly."""
