"""The tuned CPU backend. docs/cpu-kernels.md explains how its parts fit together."""

from kvferry_kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
