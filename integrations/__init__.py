"""Adapters that tell the guard about a framework's epochs, steps and hooks."""
