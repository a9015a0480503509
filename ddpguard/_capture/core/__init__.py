"""The state of the guard in a rank, and what all hooks use to record a call."""
