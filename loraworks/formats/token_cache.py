"""The version of the token cache, which loraworks/data/tokens/cache.py writes.

Raise it with any change to how rows are read or rendered. A pool then keeps new jobs from older workers.
"""

FORMAT = 3

UNUSED_DAYS = 30  # an entry that has not been used for this long is deleted
