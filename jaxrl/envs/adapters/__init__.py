"""One module for each library of environments. Each has `make`, and imports its library only when that is called."""
