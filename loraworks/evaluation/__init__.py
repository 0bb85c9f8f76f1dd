"""Whether training worked: measures of the base and of the result."""
