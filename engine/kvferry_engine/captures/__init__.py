"""Captures: what a model chose for each token, such as the experts, on its way from the device to the gateway.

A request first replays the rows that some tier or its source has pages of. It is then admitted at a resume point no
later than where those ended, and each step records the rows that follow. So every row is sent once, whatever becomes of
the request's KV. Rows are kept in pages that have the KV's keys, in groups that only the slab and the disk hold.
"""
