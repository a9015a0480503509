"""How the monitors of several hosts talk, through the job's own TCPStore."""
