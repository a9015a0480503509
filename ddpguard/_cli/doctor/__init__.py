"""`ddpguard doctor`: checks a machine before a job."""
