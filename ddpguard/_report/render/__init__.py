"""Renders a run as text, JSON, Markdown or HTML."""
