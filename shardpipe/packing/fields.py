"""What each member that was packed is, and the `fields=` argument that reads them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

from shardpipe.codecs.table import is_clip, is_spatial
from shardpipe.fields import OWN_KEYS
from shardpipe.manifest.format import NAME
from shardpipe.manifest.main_image import Presence, main_clip, main_image, one_member
from shardpipe.packing.boxes import box_format
from shardpipe.packing.findings import has_deep_values
from shardpipe.packing.sample import Collection, Members
from shardpipe.selection.layout import FIT_RECORD

_BATCH_KEYS = {"txt": "caption", "cls": "label"}


class Inventory:
    """The members that the written samples have, and their `roles` for the manifest."""

    def __init__(self, collection: Collection) -> None:
        self._yolo, self._video = collection.yolo, collection.video
        self.roles = dict(collection.roles)
        self.labels: set[bytes | None] = set()  # the values of `cls`
        self._samples: Counter[frozenset[str]] = Counter()  # by their extensions

    def add(self, members: Members) -> None:
        self.labels.add(members.get("cls"))
        self._samples[frozenset(members)] += 1
        for extension, data in members.items():
            kind = self._kind(extension)
            if not kind and (form := box_format(extension, data, self._yolo)):
                self.roles[extension] = {"kind": "boxes", "format": form}
            elif kind == "picture" and has_deep_values(extension, data):
                self.roles[extension] = {"kind": "depth"}

    def fields(self) -> str:
        """As Python code, for a program that has `import shardpipe as sp`."""
        presence = Presence.of_samples(self._samples)
        main = main_image(presence, but=self.roles)
        clips = main_clip(presence) if self._video else ()
        if clips and all(presence.count(e, clips) == presence.count(e, ()) for e in main):
            clips, main = clips + main, ()  # no sample has both, so pictures are short clips
        fields = {"video": f"sp.Video({json.dumps(';'.join(clips))})"} if clips else {}
        fields |= {"image": json.dumps(";".join(main))} if main else {}
        rest = set(presence.extensions) - {NAME, FIT_RECORD, *main, *clips}
        for name, group in self._group(presence, rest):
            name = "boxes" if self._kind(group[0]) == "boxes" else _BATCH_KEYS.get(name, name)
            while name in fields or name in OWN_KEYS:
                name += "_"
            fields[name] = self._field(group)
        return "fields={" + ", ".join(f"{json.dumps(k)}: {v}" for k, v in fields.items()) + "}"

    def _group(self, presence: Presence, rest: set[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Formats that take turns, as mask.png and mask.gif, are one field."""
        named = defaultdict(list)
        for extension in sorted(rest, key=lambda e: (e == "caption", e)):
            stem = extension.rpartition(".")[0]
            is_paired = is_spatial(extension) or self._kind(extension) in ("mask", "depth")
            if stem and (is_paired or (self._video and is_clip(extension))):
                named[stem].append(extension)
            else:
                named["txt" if extension == "caption" else extension].append(extension)
        for name, candidates in named.items():
            group = one_member(presence, candidates)
            yield name, tuple(each for each in candidates if each in group)
            yield from ((other, (other,)) for other in candidates if other not in group)

    def _field(self, group: tuple[str, ...]) -> str:
        text, kinds = json.dumps(";".join(group)), set(map(self._kind, group))
        if "boxes" in kinds:
            return f"sp.Boxes({text}, format={json.dumps(self.roles[group[0]].get('format'))})"
        if self._video and is_clip(group[0]):
            return f"sp.Video({text})"
        if kinds & {"mask", "depth"}:
            return f"sp.Mask({text})" if "mask" in kinds else f"sp.Mask({text}, fill=0)"
        if is_spatial(group[0]) or all(sample.intersection(group) for sample in self._samples):
            return text
        return f"sp.Field({text}, optional=True)"

    def _kind(self, extension: str) -> str | None:
        return self.roles.get(extension, {}).get("kind")
