"""What every kvferry process agrees on: settings, messages, page keys and the Redis directory."""
