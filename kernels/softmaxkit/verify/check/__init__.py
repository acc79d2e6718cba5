"""`check`: the verdict on a result, and the failing rows that go with it."""
