"""A whole run: set up, plan, train, export, report."""
