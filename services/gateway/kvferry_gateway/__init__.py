"""The OpenAI-compatible gateway: text in and out, keys, and routing over the fleet."""
