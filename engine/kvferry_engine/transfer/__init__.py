"""Moves pages between workers.

The reader asks the holder to lease named pages. The holder gathers them from its device into its slab and says where
they lie; the reader pulls them into its own slab over NIXL, ends the lease, and scatters them to its device. A fetch
repeats this through bounded room, while the holder may still be computing later pages.
"""
