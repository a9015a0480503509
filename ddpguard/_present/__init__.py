"""Turns findings into text and JSON."""
