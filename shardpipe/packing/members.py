"""What the written samples have: their members' roles, and the `fields` that reads them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import (
    has_frames,
    indexed_shape,
    is_recording,
    is_spatial,
    shape_of,
)
from shardpipe.fields import OWN_KEYS
from shardpipe.manifest.format import NAME
from shardpipe.manifest.main_image import Extensions, Presence, main_clip, main_image, one_member
from shardpipe.packing.boxes import box_format
from shardpipe.packing.collection import Collection, Members, pattern_of
from shardpipe.packing.rasters import (
    NPY,
    describe_array,
    has_deep_colours,
    is_flow,
    is_raster,
    raster_header,
)
from shardpipe.packing.resize import covers, has_deep_values
from shardpipe.selection.catalog import SIZES
from shardpipe.selection.layout import FIT_RECORD

USUAL_RATE = 16_000  # for a recording that cannot be measured

_BATCH_KEYS = {"txt": "caption", "cls": "label"}


class MemberStats:
    """The members of some samples. Those of several processes are merged, in the samples' order."""

    def __init__(self, collection: Collection) -> None:
        self._yolo, self._video = collection.yolo, collection.video
        self._values, self._is_foreseen = collection.values, bool(collection.parts)
        self._roles = dict(collection.roles)
        self._samples: Counter[frozenset[str]] = Counter()  # by their extensions
        self._arrays: dict[str, Shape] = {}  # a shape of each npy, and () for a TIFF of many bands
        self._sounds: dict[str, Shape] = {}  # that of each extension's first recording
        self._overlays: dict[str, str] = {}  # a field for each array that lies over the image

    @property
    def roles(self) -> dict[str, Any]:
        """For the manifest. A source in parts gives a role to each format that it might hold."""
        seen = set[str]().union(*self._samples)
        kept = (e for e in self._roles if self._kind(e) and (e in seen or not self._is_foreseen))
        return {extension: self._roles[extension] for extension in kept}

    def add(self, members: Members) -> None:
        self._samples[frozenset(map(pattern_of, members))] += 1
        for extension, data in members.items():
            kind = self._kind(extension)
            if not kind and (form := box_format(extension, data, self._yolo)):
                self._roles[extension] = {"kind": "boxes", "format": form}
            elif is_raster(extension, data) or (kind and has_deep_colours(extension, data)):
                self._arrays[extension] = ()
                if kind == "picture" and is_flow(extension, data):
                    self._roles[extension] = {"kind": "flow"}
            elif extension.endswith(NPY) and extension not in self._arrays:
                self._arrays[extension] = shape_of(extension, data)
                if kind == "depth" and is_flow(extension, data):
                    self._roles[extension] = {"kind": "flow"}
                elif not kind and (field := _describe_overlay(extension, members)):
                    self._overlays[extension] = field
            elif kind == "picture" and has_deep_values(extension, data):
                self._roles[extension] = {"kind": "depth"}
            elif is_recording(extension) and not self._sounds.get(extension):
                with suppress(ValueError):
                    self._sounds[extension] = indexed_shape(extension, data, strict=True)

    def state(self) -> dict[str, Any]:
        """As JSON, for `merge`."""
        samples = [[sorted(own), count] for own, count in self._samples.items()]
        shapes = {"arrays": self._arrays, "sounds": self._sounds}
        return {"roles": self.roles, "samples": samples, "overlays": self._overlays, **shapes}

    def merge(self, state: dict[str, Any]) -> None:
        for extension, role in state["roles"].items():
            if self._kind(extension) in (None, "picture") or role["kind"] == "flow":  # corrections
                self._roles[extension] = role
        self._samples.update({frozenset(own): count for own, count in state["samples"]})
        self._overlays = state["overlays"] | self._overlays
        for extension, shape in state["arrays"].items():
            self._arrays.setdefault(extension, tuple(shape))
        for extension, shape in state["sounds"].items():
            self._sounds[extension] = self._sounds.get(extension) or tuple(shape)

    def fields(self) -> str:
        """As Python code, for a program that has `import shardpipe as sp`."""
        presence = Presence.of_samples(self._samples)
        single = Presence([e for e in presence.extensions if "*" not in e], presence.count)
        main = main_image(single, but=self.roles)
        clips = main_clip(single) if self._video else ()
        if clips and all(presence.count(e, clips) == presence.count(e, ()) for e in main):
            clips, main = clips + main, ()  # no sample has both, so images are short videos
        fields = {"video": f"sp.Video({_quote(clips)})"} if clips else {}
        # Latents and embeddings must come as they are stored. What has a mask is a raster.
        is_array = bool(self.roles) and not (main or clips) and len(self._arrays.get(NPY, ())) > 1
        if is_array and presence.count(NPY, ()) == self._samples.total():
            main = (NPY,)
        fields |= {"image": self._as_array(main) or _quote(main)} if main else {}
        rest = set(presence.extensions) - {NAME, FIT_RECORD, *main, *clips}
        for name, group in self._group(presence, rest - ({SIZES} if self._values else set())):
            name = "boxes" if self._kind(group[0]) == "boxes" else _BATCH_KEYS.get(name, name)
            while name in fields or name in OWN_KEYS:
                name += "_"
            kind = self._kind(group[0])
            is_array = is_spatial(group[0]) or kind == "flow" or (main == (NPY,) and kind == "mask")
            fields[name] = (is_array and self._as_array(group)) or self._field(group)
        return "fields={" + ", ".join(f"{json.dumps(k)}: {v}" for k, v in fields.items()) + "}"

    def _group(self, presence: Presence, rest: set[str]) -> Iterator[tuple[str, Extensions]]:
        """Formats that take turns, as mask.png and mask.gif, are one field."""
        named = defaultdict(list)
        for extension in sorted(rest, key=lambda e: (e == "caption", e)):
            named[self._name(extension)].append(extension)
        for name, candidates in named.items():
            group = candidates if "*" in candidates[0] else one_member(presence, candidates)
            yield name, tuple(each for each in candidates if each in group)
            yield from ((other, (other,)) for other in candidates if other not in group)

    def _name(self, extension: str) -> str:
        """The key of a member in a batch."""
        if value := next((n for n, own in self._values.items() if extension in own), None):
            return value
        stem = extension.rpartition(".")[0]
        if "*" in stem:
            return "_".join(word for word in stem.split(".") if word != "*")
        if is_recording(extension):
            return stem or "audio"
        is_paired = is_spatial(extension) or self._kind(extension) in ("mask", "depth", "flow")
        if stem and (is_paired or (self._video and has_frames(extension))):
            return stem
        return "txt" if extension == "caption" else extension

    def _field(self, group: Extensions) -> str:
        text, kinds = _quote(group), set(map(self._kind, group))
        if "*" in text:
            return text
        if "boxes" in kinds:
            return f"sp.Boxes({text}, format={json.dumps(self._roles[group[0]].get('format'))})"
        if self._video and has_frames(group[0]):
            return f"sp.Video({text})"
        if is_recording(group[0]):
            shape = self._sounds.get(group[0])
            return f"sp.Audio({text}, rate={shape[1] if shape else USUAL_RATE})"
        if kinds & {"mask", "depth"}:
            return f"sp.Mask({text})" if "mask" in kinds else f"sp.Mask({text}, fill=0)"
        if group[0] in self._overlays and self._name(group[0]) not in self._values:
            return self._overlays[group[0]]
        if is_spatial(group[0]) or all(sample.intersection(group) for sample in self._samples):
            return text
        return f"sp.Field({text}, optional=True)"

    def _as_array(self, group: Extensions) -> str | None:
        shapes = [self._arrays[extension] for extension in group if extension in self._arrays]
        masks = (shape for name, shape in self._arrays.items() if self._kind(name) == "mask")
        labels = next(masks, ()) if group == (NPY,) else ()
        return describe_array(group, shapes[0], self._kind(group[0]), labels) if shapes else None

    def _kind(self, extension: str) -> str | None:
        """An array of one axis, such as tokens, lies over no image, whatever flag paired it."""
        is_flat = len(self._arrays.get(extension, ())) == 1
        return None if is_flat else self._roles.get(extension, {}).get("kind")


def _describe_overlay(extension: str, members: Members) -> str | None:
    """A stream refuses a plain field for an array that lies over the image and no flag names.

    One of the image's size follows its crop, and a smaller one, such as a latent, stays as it is.
    """
    main = main_image(Presence.of_sample(members))
    size = raster_header(members[main[0]]).upright if main and "." not in main[0] else None
    shape, text = shape_of(extension, members[extension]), _quote((extension,))
    if not (size and (covers(shape[:2], size) or covers(shape[-2:], size))):
        return None
    if size not in (shape[:2], shape[-2:]):
        return f"sp.Field({text}, as_stored=True)"
    if is_flow(extension, members[extension]):
        return describe_array([extension], shape, "flow")
    return (
        f"sp.Mask({text}, fill=0)"
        if shape[:2] == size
        else describe_array([extension], shape, None)
    )


def _quote(group: Extensions) -> str:
    return json.dumps(";".join(group))
