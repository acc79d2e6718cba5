"""The error that rounding can explain in a softmax, and the judging of rows against it."""
