"""Jobs that follow a project's training: evaluations and merges."""
