"""Moving values between the lanes of several vectors."""

from softmaxkit.jit.builder import Value


def transpose_squares(vectors: list[Value]) -> list[Value]:
    """Transpose the 4 x 4 square in each group of four lanes, with shuffles that stay within 128 bits."""
    lanes = vectors[0].lanes

    def mix(first: Value, second: Value, picks: tuple[int, ...]) -> Value:
        indices = [group + pick % 4 + lanes * (pick // 4) for group in range(0, lanes, 4) for pick in picks]
        return first.shuffle(indices, second)

    pairs = [
        [mix(vectors[pair], vectors[pair + 1], picks) for pair in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [mix(upper, lower, picks) for upper, lower in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
