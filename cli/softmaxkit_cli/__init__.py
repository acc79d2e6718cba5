"""The softmaxkit command: flags, files and rendering. No mathematics."""

PROGRAM = "softmaxkit"
