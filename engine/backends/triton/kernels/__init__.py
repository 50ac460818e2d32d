"""The Triton kernels. They compute in float32, and every offset into a large tensor is 64-bit.

Triton compiles a kernel anew for each value of a constexpr, and for each integer that is 1 or a
multiple of 16. So whatever varies from step to step is named in `do_not_specialize`, and a worker
compiles nothing once it serves.
"""
