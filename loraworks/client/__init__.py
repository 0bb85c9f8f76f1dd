"""A service's REST API from Python. Imports no torch."""

from loraworks.client.calls import Client, Project

__all__ = ["Client", "Project"]
