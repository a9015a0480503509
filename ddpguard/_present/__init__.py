"""Turns findings and pictures of a job into text, JSON, Markdown and HTML."""
