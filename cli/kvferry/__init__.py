"""kvferry serves language models with prefill and decode in separate workers."""
