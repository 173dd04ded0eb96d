"""The kernels for GPUs. With TRITON_INTERPRET=1 they also run, slowly, on tensors in host memory.

Sizes that a model fixes are compile-time constants. Sizes that change from step to step are never specialized on, so a
kernel that has run once does not compile again in the middle of a stream.
"""

from kvferry_kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
