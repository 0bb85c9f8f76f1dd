"""Writing artifacts, and loading them back to check them."""
