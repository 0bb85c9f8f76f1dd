"""Several devices for one job: starting a process for each, and keeping those in step."""
