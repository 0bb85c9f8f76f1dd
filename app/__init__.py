"""The service: settings, store, HTTP API and commands."""
