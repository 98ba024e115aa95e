"""Clips that are damaged, of another kind or too large are refused, with the cause."""

import io
import random
import struct
import wave

import av
import pytest
from support import picture
from support.clips import numbered_clip, remuxed, scrambled

from shardpipe.codecs.base import Context
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.crops import center_crop

CLIP = numbered_clip(30)
FILES = {
    "mp4": CLIP,
    "mp4 with its list in front": None,
    "fragments": remuxed(CLIP, movflags="frag_keyframe+empty_moov+skip_trailer"),
    "mkv": remuxed(CLIP, "matroska"),
    "live mkv": remuxed(CLIP, "matroska", live="1"),
}


@pytest.fixture(params=FILES)
def clip(request, tmp_path):
    if FILES[request.param]:
        return FILES[request.param]
    with (
        av.open(io.BytesIO(CLIP)) as source,
        av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as container,
    ):
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            container.mux(packet)
    return (tmp_path / "a.mp4").read_bytes()


def test_a_clip_that_is_cut_short_is_a_fault(clip):
    for length in 20, len(clip) // 3, len(clip) // 2, len(clip) - 1:
        with pytest.raises(ValueError, match="cut short"):
            VideoCodec().probe(clip[:length])
    if clip.find(b"mdat") > clip.find(b"stsz") > 0:  # a box that reaches "to the end" hides the cut
        at = clip.rindex(b"mdat") - 4
        with pytest.raises(ValueError, match="cut short"):
            VideoCodec().probe(clip[:at] + bytes(4) + clip[at + 4 : -200])


@pytest.mark.parametrize("format", ["mp4", "mkv"])
@pytest.mark.parametrize("tail", [b"\n", bytes(512), b"what a camera has appended"])
def test_bytes_after_the_end_do_no_harm(format, tail):
    assert VideoCodec().probe(FILES[format] + tail) == VideoCodec().probe(CLIP)


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
@pytest.mark.parametrize("format", ["mkv", "live mkv", "browser", "fragments", "mp4"])
def test_a_damaged_stretch_is_a_fault_and_never_a_shorter_clip(format, fill):
    clip = FILES.get(format) or as_a_browser_records(FILES["live mkv"])
    assert VideoCodec().probe(clip)[2] == 30
    faults = 0
    for at in range(len(clip) // 10, len(clip) - 700, 97):
        try:
            assert VideoCodec().probe(clip[:at] + fill * 600 + clip[at + 600 :])[2] == 30
        except ValueError:
            faults += 1
    assert faults


def test_an_avi_that_lacks_frames_is_a_fault():
    clip = numbered_clip(30, format="avi", codec="mpeg4")
    with pytest.raises(ValueError, match="cut short"):
        VideoCodec().probe(clip[: clip.index(b"idx1") - 100])
    at = clip.index(b"00dc", (clip.index(b"movi") + clip.index(b"idx1")) // 2)
    with pytest.raises(ValueError, match="damaged between its frames"):
        VideoCodec().probe(clip[:at] + bytes(8) + clip[at + 8 :])


def test_tags_need_not_be_utf_8():
    clip = FILES["mkv"].replace(b"Lavf", b"L\xe4vf")
    assert clip != FILES["mkv"] and VideoCodec().probe(clip) == VideoCodec().probe(CLIP)


def as_a_browser_records(clip):
    """With every cluster's length unknown."""
    first, *clusters = clip.split(name := b"\x1f\x43\xb6\x75")
    return name.join([first, *(b"\xff" + rest[9 - rest[0].bit_length() :] for rest in clusters)])


def test_any_damage_is_a_value_error_or_leaves_all_the_frames(clip):
    draw, codec = random.Random(0), VideoCodec(16, frames=3)
    context = Context(center_crop((32, 48), (16, 16)))
    for _ in range(60):
        damaged = bytearray(clip)
        for _ in range(4):
            damaged[draw.randrange(len(clip))] = draw.randrange(256)
        try:
            assert codec.decode(bytes(damaged), context).value.shape == (3, 3, 16, 16)
        except ValueError as error:
            assert type(error) is ValueError and ("clip" in str(error) or "fills" in str(error))


def test_damaged_frames_are_found_by_decoding_and_not_by_the_index():
    codec, clip = VideoCodec(), scrambled(CLIP)
    assert codec.probe(clip) == codec.probe(CLIP)
    for work in codec.check, lambda data: codec.for_row(2).decode(data, Context()):
        with pytest.raises(ValueError, match="the clip is damaged"):
            work(clip)


def test_a_frame_that_the_decoder_had_to_patch_up_is_a_fault():
    clip = numbered_clip(3, (96, 96), options="crf=1")
    at = clip.rindex(b"moov") - 100
    with pytest.raises(ValueError, match="the clip is damaged"):
        VideoCodec().decode(clip[: at - 200] + b"\xff" * 200 + clip[at:], Context())


def test_sound_alone_is_no_clip():
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1600))
    file = io.BytesIO()
    with av.open(io.BytesIO(sound.getvalue())) as source, av.open(file, "w", "mov") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        for frame in source.decode():
            container.mux(stream.encode(frame))
    with pytest.raises(ValueError, match="has no video stream"):
        VideoCodec().probe(file.getvalue())


@pytest.mark.parametrize("data", [b"", picture(8, 8), b"ffconcat version 1.0\nfile other.mp4\n"])
def test_other_files_are_not_opened(data):
    with pytest.raises(ValueError, match="not an MP4, MOV, MKV, WebM or AVI clip"):
        VideoCodec().probe(data)


def test_frames_past_the_limit_are_refused_by_the_index():
    clip = numbered_clip(2, codec="libvpx-vp9")
    at = clip.rindex(b"vp09") + 28
    with pytest.raises(ValueError, match="limit of 67,108,864 pixels: they are 16,000 x 9,000"):
        VideoCodec().probe(clip[:at] + struct.pack(">HH", 16_000, 9000) + clip[at + 4 :])


def test_a_row_past_the_limit_is_refused_before_any_decoding():
    context = Context(center_crop((32, 48), (4096, 4096)))
    with pytest.raises(ValueError, match=r"1,249 frames of 4096x4096 .* limit of 2,147,483,648"):
        VideoCodec(1000).decode(scrambled(CLIP), context)
