"""The models that RecurrSim is compared with. They run in PyTorch alone.

Each maps `a` and `params` to the next field, and has a `loss` of those and the truth.
"""
