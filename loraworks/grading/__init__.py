"""Giving a model's answers rewards, for reinforcement learning and evaluations. Imports no torch."""
