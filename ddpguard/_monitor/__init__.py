"""The monitor: a process that watches one attempt on one host, judges it, and stops its ranks."""
