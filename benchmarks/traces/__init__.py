"""Replays request traces through the real router and cache code, with simulated compute."""
