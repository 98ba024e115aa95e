"""Which matrix turns a frame's YUV into RGB."""

import av

# By their numbers in H.273.
_BT709, _BT601 = 1, 6
_UNTAGGED = 0, 2, 3  # none, unspecified and reserved
_CONVERTIBLE = _BT709, 4, 5, _BT601, 7, 9  # with FCC, BT.470, SMPTE 240M and BT.2020


def colour_matrix(frame: av.VideoFrame) -> int:
    """Its own, or what players take for a frame with none. FFmpeg would always take BT.601."""
    if frame.format.is_rgb or frame.colorspace in _CONVERTIBLE:
        return frame.colorspace
    if frame.colorspace not in _UNTAGGED:
        raise ValueError(
            f"the clip's colour matrix, number {frame.colorspace} of H.273, cannot be made RGB "
            "(convert it to BT.709)"
        )
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return _BT709 if is_hd else _BT601
