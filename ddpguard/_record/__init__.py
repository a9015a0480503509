"""Writes and reads the files in which ranks and monitors record a run. It imports no torch."""
