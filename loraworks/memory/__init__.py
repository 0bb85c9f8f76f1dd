"""Measuring memory, capping it, and choosing how a step is split."""
