"""The checks of `packtrain doctor`."""
