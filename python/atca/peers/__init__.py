"""The engine beside PyTorch and ONNX Runtime, on the same weights and input (docs/performance.md)."""
