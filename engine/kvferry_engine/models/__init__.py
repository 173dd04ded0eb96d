"""Models: short compositions of shared layers, written once for every device."""
