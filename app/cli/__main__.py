"""`python -m app.cli`, for callers that cannot count on the `loraworks` script being on the path."""

from app.cli.main import main

main()
