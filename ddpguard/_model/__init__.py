"""Defines the plain data that all parts share, such as findings and facts. It does no I/O."""
