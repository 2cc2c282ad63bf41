"""Continuous batching: which tokens run in each step, and how long a step may take."""
