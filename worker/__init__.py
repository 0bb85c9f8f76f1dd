"""Claims jobs from the database and runs each in a trainer process."""
