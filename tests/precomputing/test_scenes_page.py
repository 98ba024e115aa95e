"""docs/jobs/scenes.md, with tiny stock models of random weights."""

import json
import shlex

import pytest
import torch
from support import examples, write_tar
from support.clips import numbered_clip, numbers_in
from support.commands import printed, write_folder

import shardpipe as sp

PAGE = "docs/jobs/scenes.md"
WINDOWS = [(0, 8), (8, 28), (30, 70)]  # at 16 fps: too short, 17 frames, and 33


def write_cosmos():
    for shard, key in enumerate("ab"):
        windows = [
            {"start_frame": first, "end_frame": end, "qwen_caption": key * first}
            for first, end in WINDOWS
        ]
        write_tar(f"cosmos/video/{shard}.tar", {f"{key}.mp4": numbered_clip(70 + shard, fps=16)})
        document = json.dumps({"t2w_windows": windows}).encode()
        write_tar(f"cosmos/metas/{shard}.tar", {f"{key}.json": document})
    info = {"data_keys": ["video", "metas"], "data_list": ["0.tar", "1.tar"], "root": "."}
    write_folder("cosmos", {"wdinfo.json": json.dumps(info)})


def tiny_models():
    import diffusers

    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval()
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=17,
        num_attention_heads=1,
        attention_head_dim=12,
        num_layers=1,
        text_embed_dim=4,
        adaln_lora_dim=4,
        extra_pos_embed_type=None,
        concat_padding_mask=False,  # which would need torchvision
    )
    return {"vae": vae, "transformer": transformer}


@pytest.mark.filterwarnings("ignore:.*(over a quarter|mostly fillers|mostly padding)")
def test_the_page_trains_on_a_latent_for_each_window(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_cosmos()
    printed(*shlex.split(*examples(PAGE, "sh"))[1:], "--workers", 1)

    def embed(captions):
        return torch.tensor([len(text) for text in captions]).view(-1, 1, 1).expand(-1, 3, 4)

    names, calls = tiny_models() | {"embed": embed, "device": "cpu", "epochs": 1}, []
    model = names["transformer"]
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    before = model.proj_out.weight.clone()
    exec("".join(examples(PAGE)).replace("for_resolution(256", "for_resolution(32, step=16"), names)
    assert names["latents"].keys() == ["a@1", "a@2", "b@1", "b@2"]
    assert not model.proj_out.weight.equal(before) and model.proj_out.weight.isfinite().all()

    fields, first_frames = names["fields"] | {"video": sp.Video("mp4", fps=16)}, []
    for batch in sp.ValStream(names["latents"], batch_size=1, fields=fields):
        first, end = WINDOWS[int(batch["__key__"][0][-1])]
        count = 17 if end - first < 33 else 33
        start = first + (end - first - count) // 2
        assert numbers_in(batch["video"][0]) == list(range(start, start + count))
        assert batch["latent"].shape[2] == 1 + count // 4 and batch["text"][0, 0, 0] == first
        with torch.no_grad():
            alone = names["encode"]({"video": batch["video"][:, :, :1], "caption": [""]})["latent"]
        torch.testing.assert_close(alone, batch["latent"][:, :, :1])
        first_frames.append(batch["latent"][0, :, 0].float())
    assert sorted(call["hidden_states"].shape[2] for call in calls) == [5, 9]
    for row in (row for call in calls for row in call["hidden_states"]):
        assert any(row[:, 0].equal(frame) for frame in first_frames)
