"""Lets the monitors of several hosts talk to each other through the job's own TCPStore."""
