"""Holds the rules. Each turns the records of a job into findings of one kind."""
