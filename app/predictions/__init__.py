"""Predictions on a whole file, as a job, with a completed project's model or with a base model."""
