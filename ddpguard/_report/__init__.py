"""Builds and renders `report`, `status` and the HTML page from a run folder."""
