"""Checks and measures the engine on a GPU host. `docs/gpu.md` describes its use."""
