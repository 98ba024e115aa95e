"""What a codec must do, and may do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.window import Window
from shardpipe.crops import Crop
from shardpipe.crops.patch import Block
from shardpipe.geometry import Colour, Geometry, Size, same_ratio
from shardpipe.storage.stretches import STRETCH_BYTES, Content

Shape = tuple[int, ...]
Played = tuple[float, float]  # when a row of a video begins in its file, and its length in seconds


class Context(NamedTuple):
    """What a sample's members are decoded for. Only spatial ones need it."""

    geometry: Geometry | None = None  # None leaves a member at its own size
    flipped: bool = False
    background: Colour = (255, 255, 255)
    out: NDArray[np.uint8] | None = None  # its row of the batch, if the codec has a `buffer_shape`
    color_profile: bool = False  # whether to convert from an embedded one to sRGB
    size: Size | None = None  # of the main picture, upright
    seed: int = 0  # of this visit to the sample
    shared: dict[Any, Any] | None = None  # for work that the fields of one member share
    stretch: bool = False  # whether a member may have another aspect ratio than the main picture
    window: Window | None = None  # the part of the member that the row is
    played: Played | None = None  # by the row's main video, which sound keeps in step with
    own_crop: Crop | None = None  # in place of `geometry`, one that gives each image its own size
    block: Block | None = None  # a patch or a tile, of which `geometry` has the last two axes

    def geometry_for(self, size: Size) -> Geometry:
        """That of a member of this upright size."""
        if self.own_crop:
            return self.own_crop(size, size, self.seed, self.flipped)
        if not self.geometry:
            return Geometry.whole(size, size, self.flipped)
        main = self.geometry.original
        if size != main and not self.stretch and not same_ratio(size, main):
            raise RatioMismatch(size, main)
        return self.geometry


class RatioMismatch(ValueError):
    """A member cannot follow the main picture's crop, since its aspect ratio is another."""

    def __init__(self, size: Size, main: Size) -> None:
        super().__init__(f"it is {size[1]}x{size[0]}, and its picture is {main[1]}x{main[0]}")
        self.size, self.main = size, main


class WithExtras(NamedTuple):
    """A decoded value, and arrays that go beside it in the sample, as NAME_suffix."""

    value: Any
    extras: dict[str, NDArray[Any]]  # by suffix
    played: Played | None = None  # if it is a video


class Pending(NamedTuple):
    """A value whose memory is not yet written, and the call that writes it."""

    value: Any
    fill: Callable[[], object]


class Codec:
    """One kind of member. This base class is the kind that stays bytes.

    A subclass needs a `name` and `decode`, and a line in `table.CODECS`.

    Methods run on many threads at once, get the bytes with any `.gz` undone, and raise `ValueError`
    for damage, with the cause as its text.

    `shardpipe index` imports every codec and must start without torch. So a codec imports what is
    heavy inside its methods, and lists those modules in `imports`.
    """

    name = "bytes"
    has_shape = False  # the index records `probe`, and buckets="stored" can group by it
    spatial = False  # its shape is (height, width): it can pick a bucket, and follows the crop
    has_frames = False  # its shape goes on with its frames and its length, as `video.timing` says
    has_sound = False  # it is a recording, whose shape is (samples, rate, channels)
    needs_field = False  # a stream leaves it as bytes, unless a field of its own kind asks for it
    stacks = False  # its values become one tensor where they agree
    maskable = False  # it has `stored_values`
    has_keys = False  # its value is a document, which a field's `path` can reach into
    has_tensors = False  # the index records `probe`: the shape of its main tensor, or ()
    unzips = True  # False gives `decode` the bytes with any `.gz` left as it is
    decodes_by_column = False  # `decode` needs no context, gives no extras, and may be run twice
    has_header = False  # it has `header_before_values`
    has_outline = False  # the index calls `outline`, and not `probe`, for a member of over 4 MiB
    reads_ranges = False  # where the index has an outline, it gets a `LargeMember` and not bytes
    stretch_bytes = STRETCH_BYTES  # the least that is read and checked of such a member
    joins_tiles = False  # it has `decode_unplaced` and `join_tiles`, so it can follow a `Mosaic`
    imports: tuple[str, ...] = ()  # loaded before any thread decodes, since a fork may come then

    @property
    def is_probed(self) -> bool:
        return self.has_shape or self.has_tensors

    @property
    def is_installed(self) -> bool:
        """False if it needs an extra that is missing. The index then takes its members as bytes."""
        return True

    def probe(self, data: bytes) -> Shape:
        """The member's shape, from its header alone."""
        return ()

    def outline(self, data: Content) -> tuple[Shape, bytes]:
        """A large member's shape, and what it takes to find its parts: b"" if there is no way."""
        raise NotImplementedError

    def foresee(self, data: Content, context: Context) -> Any:
        """If it `reads_ranges`: `announce` the spans that `decode` will read, for read-ahead.

        It returns the extras that other members depend on, if there are any, as `WithExtras`.
        """

    def decode(self, data: bytes, context: Context) -> Any:
        """The value of one sample. A NumPy array reaches the user as a tensor."""
        return data

    def begin(self, data: bytes, context: Context) -> Any:
        """The same, or a `Pending` that leaves the heavy work for later.

        Streams begin several rows before they fill any. Decoding an image clears the processor's
        caches, and Python that runs right after it takes several times as long.
        """
        return self.decode(data, context)

    def decode_unplaced(self, data: bytes, context: Context) -> Any:
        """A member before any crop or flip, in a form of the codec's own. It raises all errors."""
        raise NotImplementedError

    def join_tiles(
        self, tiles: Sequence[tuple[Any, Geometry]], out: NDArray[np.uint8] | None
    ) -> Any:
        """A row's value from some of those, which it must not change, or a `Pending` one."""
        raise NotImplementedError

    def decode_all(self, contents: list[bytes]) -> list[Any]:
        """The values of a column, if the codec `decodes_by_column`. No error of it is shown."""
        context = Context()
        return [self.decode(data, context) for data in contents]

    def document(self, data: bytes, context: Context) -> Any:
        """The value that a field's `path` reaches into."""
        return self.decode(data, context)

    def collate(self, values: list[Any]) -> Any:
        """A batch's column, from the values as a transform left them. None is among them."""
        from shardpipe.codecs.tensors import stack, stack_rows

        return stack(values, stack_rows)

    def check_quickly(self, data: bytes) -> None:
        """Find the damage that costs little to find. `pack` calls this."""
        self.probe(data)

    def check(self, data: bytes) -> None:
        """Find all damage. `verify --decode` calls this."""
        self.decode(data, Context())

    def decode_only(self, data: bytes, context: Context) -> None:
        """The part of `decode` that is not resizing, which `bench` times apart."""
        self.decode(data, context)

    def describe(self, shape: Shape) -> str:
        """A shape as people write it."""
        return str(shape)

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape | None:
        """The bytes of one row, if `decode` can write straight into the batch.

        `size` is that of the fitted picture, or None where it is not known. `frames` is a clip's.
        """
        return None

    def view(self, buffer: NDArray[np.uint8]) -> NDArray[Any]:
        """One such row, or a batch of them, with its axes as the user gets them."""
        return buffer

    def header_before_values(self, data: bytes) -> bytes | None:
        """A member's start, if any array that it holds follows as it would lie in memory.

        Members with that same start are then read straight into the batch.
        """
        raise NotImplementedError

    def stored_values(self, data: bytes) -> NDArray[Any]:
        """The numbers in the file, as upright [height, width] or [height, width, channel]."""
        raise NotImplementedError


class Unstackable(Exception):
    """The values of a column that must be a tensor have different shapes."""

    def __init__(self, row: int) -> None:
        self.row = row  # the first that differs from row 0


class as_value_error:
    """Each library fails in its own way. Whatever one raises is reported as a damaged member.

    It is entered for every member, and `contextmanager` would cost more than decoding a small one.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, MemoryError):
            cause = str(error) or type(error).__name__
            raise ValueError(f"unreadable {self._name}: {cause}") from None
