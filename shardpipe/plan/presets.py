"""The usual sets of bucket sizes, as (height, width)."""

Sizes = set[tuple[int, int]]

# The widths that go with each height in appendix I of the SDXL report (arXiv:2307.01952).
_SDXL = {
    512: (1856, 1920, 1984, 2048),
    576: (1664, 1728, 1792),
    640: (1536, 1600),
    704: (1344, 1408, 1472),
    768: (1280, 1344),
    832: (1152, 1216),
    896: (1088, 1152),
    960: (1024, 1088),
    1024: (1024,),
}


def equal_area(resolution: int, step: int, max_ratio: float) -> Sizes:
    """For each long side, the longest short side that stays within `resolution` squared."""
    square = resolution // step * step
    sizes = {(square, square)}
    for long in range(square + step, int(resolution * max_ratio**0.5) + 1, step):
        short = min(long, resolution**2 // long // step * step)
        if long <= max_ratio * short:
            sizes.add((short, long))
    return _both_ways(sizes)


def sdxl() -> Sizes:
    sizes = _both_ways({(height, width) for height, widths in _SDXL.items() for width in widths})
    return sizes - {(1344, 704)}  # the published list has this one only lying down


def novelai() -> Sizes:
    """Sides of 256 to 1024 in steps of 64, within an area of 512 x 768; and 512 x 512."""
    sides = range(256, 1024 + 1, 64)
    return _both_ways({(s, min(1024, 512 * 768 // s // 64 * 64)) for s in sides} | {(512, 512)})


def _both_ways(sizes: Sizes) -> Sizes:
    return sizes | {(width, height) for height, width in sizes}
