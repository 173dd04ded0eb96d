"""Simulates the autoscaler over a day, against the smallest fixed fleet."""
