"""CPU kernels, written in Python and compiled by llvmlite. A GPU run does not import them."""
