"""Implements the `ddpguard` command, with one module for each subcommand."""
