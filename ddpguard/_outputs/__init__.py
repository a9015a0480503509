"""Prints findings and events as they happen."""
