"""A worker of several processes, one for each device. Rank 0 starts the others, and they all end together.

In tensor parallelism rank 0 alone schedules, samples and speaks to the fleet. The others follow: each repeats its
passes on a shard of the model, and its copies on a share of the KV heads.
"""
