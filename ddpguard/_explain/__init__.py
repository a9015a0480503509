"""Diagnoses the output of a job that ran without the guard, and prints each code's page."""
