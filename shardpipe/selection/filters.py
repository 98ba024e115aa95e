"""Leaves out the samples that a stream cannot use, and says why, or why it must not go on."""

from collections.abc import Callable, Collection
from typing import cast

import numpy as np

from shardpipe.arrays import Ints, Subset
from shardpipe.codecs.table import has_frames
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.fields import Choices, ParsedFields
from shardpipe.manifest.main_image import Presence, having
from shardpipe.manifest.view import View
from shardpipe.selection.formats import advise_on_formats
from shardpipe.selection.grouping import Grouping, shape_numbers
from shardpipe.storage.locations.splits import FOR_TRAINING, splits_in

SPLIT = "split"  # the column that says which samples are held out

OnLeftOut = Callable[[str, Ints], object]  # takes a reason, and the manifest's numbers of samples


class SampleFilter:
    """Narrows a view, one rule at a time. `read` are the extensions that the stream reads.

    Attributes:
        view: The samples that are left.
        left_out: A line for each reason why the others are left out.
    """

    def __init__(self, given: View, read: Collection[str], on_left_out: OnLeftOut | None) -> None:
        self._given = self.view = given
        self._manifest, self._on_left_out = given.manifest, on_left_out
        self._unread = given.manifest.fields.keys() - {*read, *given.manifest.roles}
        self.left_out: list[str] = []

    def keep_having(self, needs: dict[str, Choices]) -> str | None:
        """Leave out the samples that lack a member. If that is most of them, return a refusal.

        `needs` has the members by the words that name them in a message.
        """
        lacked = {}
        for what, choices in needs.items():
            if any(self._manifest.fields[extension].sample is None for extension in choices):
                continue
            has = having(self._manifest, choices)
            if len(lacking := np.flatnonzero(self.view.all_flags() & ~has)):
                reason = f"it lacks {what} ({abridge(choices)})"
                self._leave_out(lacking, reason, self._advise_on_formats(choices))
                self.view, lacked[what] = self.view.only(has), choices
        if not len(self.view):
            raise ShardpipeError(f"No sample has all of {abridge(list(needs))}.")
        return self._explain_lack(lacked) if 2 * len(self.view) < len(self._given) else None

    def explain_missed(self, fields: ParsedFields) -> str | None:
        """A refusal, if a field that samples may lack would miss their members by the format."""
        for name, field in fields.items():
            if not field.required and (advice := self._advise_on_formats(field.choices)):
                return printable(f'"{name}" would miss members of {self._manifest}. ') + advice
        return None

    def keep_readable_clips(self, name: str, choices: Choices, skip: bool) -> None:
        """Refuse a field's videos that the index could not read or, with `skip`, leave them out."""
        manifest = self._manifest
        if any(manifest.fields[e].shape is None for e in choices if has_frames(e)):
            raise ShardpipeError(
                f'fields: "{name}" is a Video, and {manifest} does not have the frames of '
                "its clips. Index the tars again with `shardpipe index --video` (video=True)."
            )
        if not (unread := shape_numbers(self.view, choices) == 0).any():
            return
        samples = self.view.numbers(np.flatnonzero(unread))
        if unread.all() or not skip:
            raise ShardpipeError(
                f"The index could not read the clip of {len(samples):,} sample(s) for "
                f'"{name}". The first is {manifest.name_of(int(samples[0]))}. '
                "`shardpipe index --video` says why, and with --skip-bad leaves them out."
                + ("" if unread.all() else ' Or pass on_error="skip".')
            )
        self._leave_out(samples, "its clip cannot be read")
        self.view = self.view.only(~self.view.by_number(unread))

    def keep_within_limits(self, grouping: Grouping, shape_of: Ints, shapes: Ints) -> Ints:
        """Leave out the samples that the grouping refuses, and return the shapes of the others."""
        for reason, broken in grouping.refusals(shapes).items():
            if not (broken.any() and (out := broken[shape_of]).any()):
                continue
            refused = self.view.by_number(out)
            self._leave_out(cast(Ints, Subset(refused)), reason)
            if out.all():
                what = "sample" if grouping.measured or grouping.videos else "picture"
                raise ShardpipeError(f"No {what} is left. {' '.join(self.left_out)}")
            self.view = self.view.narrowed(~refused[span] for span in self.view.spans())
            del refused
            shape_of = shape_of[~out]
        return shape_of

    def _advise_on_formats(self, choices: Choices) -> str | None:
        return advise_on_formats(presence_in(self._given), choices, self._unread)

    def _leave_out(self, samples: Ints, reason: str, advice: str | None = None) -> None:
        if self._on_left_out:
            self._on_left_out(reason, np.asarray(samples))
        manifest, first = self._manifest, samples[:1].astype(np.int64)
        url = manifest.shards[manifest.shard_numbers(first)[0]].url
        pointer = " `shardpipe inspect --left-out` lists them all, given the same settings."
        self.left_out.append(
            f"{len(samples):,} of {len(self._given):,} samples are left out. The first is "
            + describe(url, manifest.keys(first)[0], f"{reason}.")
            + (f" {advice}" if advice else "")
            + (pointer if 1 < len(samples) < len(self._given) else "")
        )

    def _explain_lack(self, needs: dict[str, Choices]) -> str:
        presence, manifest, given = presence_in(self._given), self._manifest, len(self._given)
        counts = sorted((-presence.count(e, ()), e) for e in manifest.fields)
        present = abridge([f"{extension} ({-count:,})" for count, extension in counts if count])
        listed = dict.fromkeys(";".join(choices) for choices in needs.values())
        condition = " and ".join(f"has('{choices}')" for choices in listed)
        advice = " ".join(filter(None, map(self._advise_on_formats, needs.values())))
        advice = advice or "If a sample may lack it, use Field(..., optional=True)."
        return printable(
            f"{given - len(self.view):,} of {given:,} samples of {manifest} "
            f"lack {' or '.join(f'{what} ({abridge(own)})' for what, own in needs.items())}, so "
            f"most would be left out. They have {present}. {advice} To "
            f'use only the {len(self.view):,}, make the source Dataset(...).where("{condition}").'
        )


def explain_mixed_splits(view: View) -> str | None:
    """Why a view must not be trained on, if its column `split` says that some of it is held out."""
    if SPLIT not in view.columns or SPLIT in view.filtered_by:
        return None
    if (cells := view.cells(SPLIT)).labels is None:
        return None
    used = np.zeros(len(cells.labels.strings), np.bool_)
    used[cells.values[cells.present]] = True
    splits = {
        value: own for value in sorted(cells.labels.strings[used]) if (own := splits_in(value))
    }
    training = [value for value, own in splits.items() if FOR_TRAINING.issuperset(own)]
    held_out = [value for value in splits if value not in training]
    if not (training and held_out):
        return None
    return printable(
        f'The column "{SPLIT}" of {view.manifest} has both {abridge(training)} and '
        f"{abridge(held_out)}, so held-out samples would be trained on. Make the source "
        f'Dataset(...).where("{SPLIT} == {training[0]!r}"). To train on several splits, name them '
        "all in that condition."
    )


def presence_in(view: View) -> Presence:
    """Of the view's own samples, so that it selects the same once it is saved."""
    return Presence.of_manifest(view.manifest, None if view.samples is None else view.all_flags)
