"""Python imports this in each process that the tests start. Importing and tracing with PyTorch make millions of lasting
objects, which the collector would by default go through again and again."""

import gc

gc.set_threshold(100_000, 20, 20)
