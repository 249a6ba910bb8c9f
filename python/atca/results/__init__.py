"""The studies behind docs/results.md: `python -m atca.results`."""
