"""Plans: whether and how a job would fit, before it is queued."""
