"""The fields of images and videos that have settings of their own: `Picture` and `Video`."""

from dataclasses import KW_ONLY
from numbers import Integral, Real
from typing import Literal

from shardpipe.arguments import frozen
from shardpipe.codecs.base import Codec
from shardpipe.codecs.picture.codec import MultiCropCodec, ViewSpec
from shardpipe.codecs.table import SUFFIXES, has_frames, has_pixels, is_spatial
from shardpipe.codecs.video.codec import VideoCodec, import_pyav
from shardpipe.crops import Crop, CropArgument, crop_of
from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.fields.base import BaseField, ParsedFields
from shardpipe.geometry import MAX_SIDE, Size, parse_size

MAX_VIEWS = 1024
MAX_FPS = 10_000


@frozen
class Picture(BaseField):
    """An image with a size, crop and flip of its own, or several random views of one.

        fields = {"image": "jpg", "style": Picture("ref.jpg", size=224)}
        fields = {"views": Picture("jpg", size=224, crop=RandomResizedCrop(), flip=True, views=2)}

    It comes as `uint8[B, 3, H, W]`, and ignores the stream's `buckets`, `crop` and `flip`.

    Args:
        extensions: The image's extension, or several, or a pattern with a star, as for a `Field`.
        size: The side of a square, or `"WIDTHxHEIGHT"`.
        crop: How the image is fitted to that size. It takes the same values as a stream's `crop`.
        flip: Mirror half of the views, at random.
        views: The number of crops to take, up to 1,024. The batch then has
            `uint8[B, views, 3, H, W]`.

    Each field and each view draws its own crop and flip, from the sample's seed and the field's
    name. The batch does not say where those crops lie. All `Picture` fields of one member share one
    decoding.

    Masks and boxes follow only the main image, so they are refused if every image is a `Picture`.
    So are the stream's own `crop` and `flip`. Several `views` are refused if nothing random would
    tell them apart.
    """

    extensions: str
    _: KW_ONLY
    size: int | str
    crop: CropArgument = "center"
    flip: bool = False
    views: int | None = None

    def __post_init__(self) -> None:
        one_of("flip", self.flip, True, False)
        if self.views is not None and whole_number("views", self.views, least=1) > MAX_VIEWS:
            raise ShardpipeError(f"views is at most {MAX_VIEWS:,}, not {self.views:,}.")
        self._spec("")
        if (self.views or 1) > 1 and not (self.flip or self.own_crop.is_random):
            raise ShardpipeError(
                f"All {self.views} views would be the same. Pass crop=RandomResizedCrop(), or take "
                "one view and copy it in a transform."
            )

    @property
    def own_size(self) -> Size:
        return _parse_size(self.size)

    @property
    def own_crop(self) -> Crop:
        return crop_of(self.crop)

    def check(self, name: str) -> None:
        if not all(map(is_spatial, self.choices)):
            raise ShardpipeError(f'fields: "{name}" must be a picture: {self.extensions!r}.')

    def codec(self, extension: str, name: str, fields: ParsedFields) -> Codec:
        pictures = {n: field for n, field in fields.items() if isinstance(field, Picture)}
        sharing = [f._spec(n) for n, f in pictures.items() if set(f.choices) == set(self.choices)]
        return MultiCropCodec(self._spec(name), sharing)

    def _spec(self, name: str) -> ViewSpec:
        views = self.views and int(self.views)
        return ViewSpec(name, self.own_size, self.own_crop, bool(self.flip), views)


@frozen
class Video(BaseField):
    """A video, decoded to the number of frames that its bucket has.

        fields = {"video": Video("mp4", fps=16), "caption": "txt"}
        buckets = Buckets.for_resolution(256, frames=[17, 33])

    It comes as `uint8[B, 3, T, H, W]`, RGB and upright, with the channels last in memory as in
    `torch.channels_last_3d`. The batch also gets `NAME_times`, `float64[B, T]`: when each frame is
    shown, in seconds from the file's first frame. Without a `Video` field, a video stays `bytes`.

    It needs PyAV: `pip install 'shardpipe[video]'`.

    Args:
        extensions: Any of `mp4`, `m4v`, `mov`, `mkv`, `webm`, `avi` and `video`, or the extension
            of an image, joined by `;`. An animated GIF, PNG, WebP or AVIF is a video. A still image
            is a video of one frame, so `"mp4;jpg"` trains on both.
        fps: The rate at which frames are chosen by their timestamps, so that motion keeps its
            speed even in a file of variable rate. None takes consecutive frames. `"fit"` spreads
            the bucket's frames evenly from the first to the last of the video or window, in
            training too, and repeats some if it has too few.
        size: The side of a square, or `"WIDTHxHEIGHT"`, for a second camera. The video then gets a
            centre crop of that size and no flip, whatever the stream's are.
        matrix: `"bt601"` or `"bt709"`, for a video that does not say how its colours are stored.
            The default is BT.601 at any size, as FFmpeg and OpenCV write and read it. Players take
            untagged HD for BT.709.

    In training, a row starts at a random frame, and validation takes the middle. With
    `Dataset.windows`, it has only frames that begin inside its window. One crop and flip applies to
    all its frames. The manual's page "Input formats and errors" says exactly which frames a row
    gets, which files are read, and what the limits are.

    **A second video** gets the start, crop and flip of the field named `video`, or else of the
    first. With `fps=None`, it gets the frames that are on show at that field's times, so a depth
    video stays aligned even if it is stored at another size or rate. The start is chosen where all
    the videos have frames for the whole row. If there is no such place, the row starts at 0 and the
    shorter video holds its last frame, which its times show. A video of another aspect ratio is
    refused unless it has a `size`.
    """

    extensions: str
    _: KW_ONLY
    fps: float | Literal["fit"] | None = None
    size: int | str | None = None
    matrix: Literal["bt601", "bt709"] | None = None

    has_frames = True
    added_keys = ("times",)
    stretch_advice = "Give it a size of its own: Video(..., size=224)"

    def __post_init__(self) -> None:
        import_pyav(*VideoCodec.imports)
        one_of("matrix", self.matrix, None, "bt601", "bt709")
        if self.size is not None:
            _parse_size(self.size)
        if (fps := self.fps) is None or (isinstance(fps, str) and fps == "fit"):
            return
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) <= MAX_FPS:
            raise ShardpipeError(
                f'fps must be None, "fit", or a number above 0 and up to {MAX_FPS:,}, not {fps!r}.'
            )
        object.__setattr__(self, "fps", float(fps))

    @property
    def follows_crop(self) -> bool:
        return self.size is None

    @property
    def own_size(self) -> Size | None:
        return None if self.size is None else _parse_size(self.size)

    def check(self, name: str) -> None:
        if self.is_pattern or not all(map(has_pixels, self.choices)):
            videos = ", ".join(filter(has_frames, SUFFIXES))
            raise ShardpipeError(
                f'fields: "{name}" must be one clip ({videos}) or picture: {self.extensions!r}.'
            )

    def codec(self, extension: str, name: str, fields: ParsedFields) -> Codec:
        still, size = is_spatial(extension), self.own_size
        return VideoCodec(self.fps, still=still, size=size, matrix=self.matrix)


def _parse_size(size: object) -> Size:
    if parsed := parse_size(f"{size}x{size}" if isinstance(size, Integral) else size):
        return parsed
    raise ShardpipeError(
        f'size must be a number such as 224, or "WIDTHxHEIGHT", with sides from 1 to {MAX_SIDE}, '
        f"not {size!r}."
    )
