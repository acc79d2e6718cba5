"""Prints `EXP_POLYNOMIALS` of softmaxkit.jit.elementary, with each one's relative error."""

import mpmath
import numpy as np

mpmath.mp.dps = 60
REACH = mpmath.mpf("0.3472")  # ln(2)/2, and a margin for the rounding of the multiple of ln(2)
GRID = [REACH * mpmath.cos(mpmath.pi * step / 3000) for step in range(3001)]


def relative_errors(coefficients):
    return [mpmath.polyval(coefficients[::-1], r) / mpmath.exp(r) - 1 for r in GRID]


def remez(degree):
    """The polynomial with the least relative error from exp, lowest power first."""
    nodes = [REACH * mpmath.cos(mpmath.pi * step / (degree + 1)) for step in range(degree + 2)]
    for _ in range(6):
        rows = [
            [r**power for power in range(degree + 1)] + [(-1) ** index * mpmath.exp(r)] for index, r in enumerate(nodes)
        ]
        coefficients = list(mpmath.lu_solve(rows, [mpmath.exp(r) for r in nodes]))[:-1]
        sizes = [0, *map(abs, relative_errors(coefficients)), 0]
        nodes = [r for index, r in enumerate(GRID) if sizes[index] < sizes[index + 1] > sizes[index + 2]]
    return coefficients


def monic(coefficients, dtype):
    """Divided by the highest coefficient, or by the nearby number that rounds the others best."""

    def rounded(divisor):
        return [float(dtype(float(coefficient / divisor))) for coefficient in coefficients[:-1]]

    def rounding_error(divisor):
        pairs = enumerate(zip([*rounded(divisor), 1], coefficients, strict=True))
        return sum(abs(got * divisor - exact) * REACH**power for power, (got, exact) in pairs)

    step = mpmath.mpf(float(np.finfo(dtype).eps)) / 8
    return rounded(min((coefficients[-1] * (1 + step * nudge) for nudge in range(-200, 200)), key=rounding_error))


for name, degree, dtype in [
    ("bf16", 3, np.float32),
    ("f16", 4, np.float32),
    ("f32", 5, np.float32),
    ("f64", 10, np.float64),
]:
    lower = monic(remez(degree), dtype)
    ratios = [error + 1 for error in relative_errors([*map(mpmath.mpf, lower), 1])]
    spread = (max(ratios) - min(ratios)) / (max(ratios) + min(ratios))
    print(f'    "{name}": ({", ".join(str(dtype(value)) for value in lower)}),  # {float(spread):.1e}')
