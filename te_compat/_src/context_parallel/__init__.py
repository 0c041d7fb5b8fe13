"""Context parallelism: attention over rows whose tokens are sharded.

It stands above the implementations, which know nothing of it. `strategies` wraps an ordinary call
in an all-to-all, or splits it into the steps of a ring or an all-gather.
"""
