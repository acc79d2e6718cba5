"""Whole models: finding and tapping the softmaxes of an ONNX graph, and capturing PyTorch's."""
