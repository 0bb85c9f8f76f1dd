"""What operators see: health, workers, metrics and webhooks."""
