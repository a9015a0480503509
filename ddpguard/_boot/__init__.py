"""Holds the `sitecustomize` that Python loads once `ddpguard run` puts this on PYTHONPATH."""
