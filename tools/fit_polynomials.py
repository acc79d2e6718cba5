"""Prints `EXP_POLYNOMIALS` of softmaxkit.jit.elementary, with each one's relative error."""

import mpmath
import numpy as np

mpmath.mp.dps = 60
MARGIN = mpmath.mpf("0.0003")  # beyond half a step, for the rounding of the multiple of ln(2)


def grid(reach):
    return [reach * mpmath.cos(mpmath.pi * step / 3000) for step in range(3001)]


def relative_errors(coefficients, reach):
    return [mpmath.polyval(coefficients[::-1], r) / mpmath.exp(r) - 1 for r in grid(reach)]


def remez(degree, reach):
    """The polynomial with the least relative error from exp, lowest power first."""
    nodes = [reach * mpmath.cos(mpmath.pi * step / (degree + 1)) for step in range(degree + 2)]
    for _ in range(6):
        rows = [
            [r**power for power in range(degree + 1)] + [(-1) ** index * mpmath.exp(r)] for index, r in enumerate(nodes)
        ]
        coefficients = list(mpmath.lu_solve(rows, [mpmath.exp(r) for r in nodes]))[:-1]
        sizes = [0, *map(abs, relative_errors(coefficients, reach)), 0]
        nodes = [r for index, r in enumerate(grid(reach)) if sizes[index] < sizes[index + 1] > sizes[index + 2]]
    return coefficients


def monic(coefficients, dtype, reach):
    """Divided by the highest coefficient, or by the nearby number that rounds the others best."""

    def rounded(divisor):
        return [float(dtype(float(coefficient / divisor))) for coefficient in coefficients[:-1]]

    def rounding_error(divisor):
        pairs = enumerate(zip([*rounded(divisor), 1], coefficients, strict=True))
        return sum(abs(got * divisor - exact) * reach**power for power, (got, exact) in pairs)

    step = mpmath.mpf(float(np.finfo(dtype).eps)) / 8
    return rounded(min((coefficients[-1] * (1 + step * nudge) for nudge in range(-200, 200)), key=rounding_error))


DEGREES = {"bf16": {1: 3, 32: 1}, "f16": {1: 4, 32: 2}, "f32": {1: 5, 32: 2}, "f64": {1: 10, 16: 6}}  # by table size
for name, degrees in DEGREES.items():
    for entries, degree in degrees.items():
        dtype, reach = np.float64 if name == "f64" else np.float32, mpmath.log(2) / (2 * entries) + MARGIN
        lower = monic(remez(degree, reach), dtype, reach)
        ratios = [error + 1 for error in relative_errors([*map(mpmath.mpf, lower), 1], reach)]
        spread = (max(ratios) - min(ratios)) / (max(ratios) + min(ratios))
        listed = " ".join(f"{dtype(value)!s}," for value in lower)
        print(f'    ("{name}", {entries}): ({listed}),  # {float(spread):.1e}')
