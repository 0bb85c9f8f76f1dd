"""Pictures and their captions, from a folder or a zip to buckets. None of it needs torch."""
