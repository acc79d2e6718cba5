"""The softmax inside fused attention, judged from Q, K, V and the output."""
