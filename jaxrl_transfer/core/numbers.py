"""Numbers as a reader wants them: with no exponent, and no digit that means nothing."""

import math

NOISE_SHARE = 1e-5
"""Of a quantity's scale: anything smaller may be float32's rounding, summed over an episode."""
MOST_DECIMALS = 12


def number(value: float) -> str:
    """Four significant digits, or all of the whole ones. NaN is blank."""
    text = _fixed(value, _decimals(value, 4))
    return text.rstrip("0").rstrip(".") if "." in text else text


def share(value: float) -> str:
    """A percentage, with a decimal where that tells it from none or all."""
    return f"{value:z.{int(0.0005 <= min(value, 1 - value) < 0.01)}%}"


def estimate(value: float, low: float, high: float) -> str:
    """Such as "3.5 (95% interval 0.2 to 8.0)"."""
    return "{} (95% interval {} to {})".format(*rounded(value, low, high))


def bracketed(value: float, low: float, high: float) -> str:
    """Such as "3.5 [0.2, 8.0]", or the value alone if its interval has no width."""
    return "{} [{}, {}]".format(*rounded(value, low, high)) if high > low else number(value)


def plus_minus(value: float, low: float, high: float) -> str:
    """Such as "3.5 ± 1.2", or the value alone if it has no interval."""
    if not (half := (high - low) / 2) > 0:
        return number(value) + (" ± 0" if high == low else "")
    return " ± ".join(_fixed(x, _decimals(half, 2)) for x in (value, half))


def rounded(value: float, low: float, high: float) -> list[str]:
    """Each of the three, to the second digit of half the interval's width."""
    if not 0 < (half := (high - low) / 2) < math.inf:
        return [number(x) for x in (value, low, high)]
    return [_fixed(x, _decimals(half, 2)) for x in (value, low, high)]


def denoised(value: float, low: float, high: float, *, scale: float) -> tuple[float, float, float]:
    """An estimate without the sizes and widths that are mere rounding in numbers of this scale."""
    noise = NOISE_SHARE * abs(scale)
    value, low, high = (0.0 if abs(x) <= noise else x for x in (value, low, high))
    return (value, value, value) if high - low <= 2 * noise else (value, low, high)


def _decimals(size: float, digits: int) -> int:
    if not 0 < abs(size) < math.inf:
        return 0
    return min(max(digits - 1 - math.floor(math.log10(abs(size))), 0), MOST_DECIMALS)


def _fixed(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}".replace("nan", "").replace("inf", "∞")
