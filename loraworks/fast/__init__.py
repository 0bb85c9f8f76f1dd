"""The fast path: the plain path's mathematics with less work."""
