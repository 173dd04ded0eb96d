"""Replaces a service's pods in an order that keeps it answering, and goes back if the new ones fail."""
