"""The run folder: what ranks write, and how it is read back. Imports no torch."""
