"""Data-parallel attention: each rank is a worker with its own requests and KV, and all ranks take every step together.

A rank that schedules a step tells the others its `Shape`. Each of them answers with its own next step, or with a row of
padding if it has none. From the same shapes every rank derives the same `Plan`, and so makes the same collectives.
"""
