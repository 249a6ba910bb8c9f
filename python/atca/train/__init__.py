"""Training: `python -m atca.train RECIPE`."""
