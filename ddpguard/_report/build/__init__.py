"""Reads a run folder into the plain data that the renderers take."""
