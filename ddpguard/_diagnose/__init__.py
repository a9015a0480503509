"""Turns the records of a job into findings. It uses no torch, no files and no clock."""
