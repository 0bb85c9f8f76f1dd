"""Uploaded datasets and data reports."""
