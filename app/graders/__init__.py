"""Checking a grader, and trying one on a sample."""
