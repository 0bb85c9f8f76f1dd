"""Projects: a spec, its jobs and their results."""
