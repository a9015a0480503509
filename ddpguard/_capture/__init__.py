"""Runs inside the ranks: hooks into torch that write the record. Standard library only."""
