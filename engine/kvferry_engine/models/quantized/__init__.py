"""Quantized weights: what a config says of them, how they are read, and how they are made while loading."""
