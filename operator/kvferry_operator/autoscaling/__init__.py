"""Scales a service's workers from what its gateways report. `policy` decides, and `loop` does the I/O."""

from kvferry_operator.autoscaling.loop import Autoscaler, Findings

__all__ = ["Autoscaler", "Findings"]
