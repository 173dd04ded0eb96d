"""The engine that both worker roles run: scheduler, cache, transfer, models and the worker shell."""
