"""The process that watches one attempt on one host, gives the verdicts, and stops the ranks."""
