"""Triton kernels. The module of the same name in `packtrain.ops` has each one's PyTorch reference.

All of them follow three rules. They use no atomics and no autotuning, so results are bitwise reproducible. No argument
that depends on the pack is specialized, so a new token count causes no compilation. Row offsets are 64-bit integers.
"""
