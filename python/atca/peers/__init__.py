"""The engine beside PyTorch and ONNX Runtime, on the same weights and input (docs/measuring.md)."""
