"""The `ddpguard` command."""
