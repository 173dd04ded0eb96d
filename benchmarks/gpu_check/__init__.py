"""Checks and times the GPU path: `python -m benchmarks.gpu_check`. It needs no network, weights or Redis."""
