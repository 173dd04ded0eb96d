"""A worker's cache below the device: the slab in host memory, and a disk.

A page that the device evicts moves to the slab, so the two add up. A page goes to disk as soon as the request that made
it ends, so the disk outlives the process. Whatever leaves or enters the worker passes through the slab.
"""
