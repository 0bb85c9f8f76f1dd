"""The database, which is the truth about projects, jobs and datasets."""
