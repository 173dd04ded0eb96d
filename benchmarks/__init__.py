"""Times kvferry and its peers. Run the modules from the repository's root, with `python -m benchmarks.NAME`."""
