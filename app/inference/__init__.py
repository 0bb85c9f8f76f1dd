"""Chat with a completed project: model names, the process that holds a model, and the routes."""
