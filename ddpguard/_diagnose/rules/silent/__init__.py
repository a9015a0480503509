"""Holds the rules for jobs that raise nothing and are wrong, or slow."""
