"""`ddpguard run` puts this folder on PYTHONPATH, so that Python loads its `sitecustomize`."""
