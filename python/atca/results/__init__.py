"""The studies behind docs/papers.md: `python -m atca.results`."""
