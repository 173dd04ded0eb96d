"""Pages: how they lie in memory, which are cached, and which each request holds."""
