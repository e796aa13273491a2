"""The integral of a black-box log density, in NumPy, so that it compiles nothing but the density."""
