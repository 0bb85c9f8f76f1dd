"""Talking with what a run has trained, in a process of its own."""
