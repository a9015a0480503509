"""Diagnoses the output of a job that ran without the guard, and holds each code's page."""
