"""From users' files to token sequences. Nothing here imports torch."""
