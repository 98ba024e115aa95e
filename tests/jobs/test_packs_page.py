"""The examples of docs/jobs/packs.md, with a tiny Qwen2-VL whose weights are random."""

import io
import json
import math

import pytest
import torch
from PIL import Image
from support import examples, picture, write_shards
from support.jobs import run_commands

import shardpipe as sp

pytest.importorskip("torchvision")
tokenizers, transformers = map(pytest.importorskip, ["tokenizers", "transformers"])

PAGE = "docs/jobs/packs.md"
STORE, QWEN, TEXT, NAVIT = examples(PAGE)
MARKS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
WORDS = ["?", *MARKS, *map(str, range(40))]
SIZES = [(56, 84), (112, 56), (56, 56), (100, 61), (20, 33)]  # the last two are resized
TEMPLATE = (
    "{% for turn in messages %}{% for part in turn.content %}"
    f"{{{{ part.text or '{''.join(MARKS)}' }}}} "
    "{% endfor %}{% endfor %}"
)


def pictures_of(number):
    return [picture(*SIZES[(number + n) % 5], seed=number + n) for n in range(number % 3)]


def chat_of(number):
    words = " ".join(str((number + n * n) % 40) for n in range(2 + number % 7))
    images = [{"type": "image"}] * len(pictures_of(number))
    return [{"role": "user", "content": [{"text": str(number)}, *images, {"text": words}]}]


def write_chat(number, _):
    images = {f"{number}.{n}.jpg": data for n, data in enumerate(pictures_of(number))}
    return images | {f"{number}.json": json.dumps(chat_of(number)).encode()}


def tiny_qwen():
    text = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    text |= {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    marks = {"vision_start_token_id": 1, "image_token_id": 2, "vision_end_token_id": 3}
    torch.manual_seed(0)
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **marks)
    return transformers.Qwen2VLForConditionalGeneration(config)


@pytest.fixture
def stored():
    """The names that the page's first block leaves."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)), "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(MARKS))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    sp.build_manifest(write_shards("chats", 40, 2, make=write_chat), "chats.json")
    exec(STORE, names := {"tokenizer": tokenizer})
    return names


def alone(names, number):
    """The model's inputs for one sample, made with no help from shardpipe."""
    images = [Image.open(io.BytesIO(data)) for data in pictures_of(number)]
    vision = dict(names["image_processor"](images, return_tensors="pt")) if images else {}
    text, *rests = (
        names["tokenizer"].apply_chat_template(chat_of(number), tokenize=False).split(MARKS[1])
    )
    for grid, rest in zip(vision.get("image_grid_thw", ()), rests, strict=True):
        text += MARKS[1] * (int(grid.prod()) // 4) + rest
    ids = names["tokenizer"](text, return_tensors="pt").input_ids
    return vision | {"input_ids": ids, "mm_token_type_ids": (ids == 2).int()}


def test_qwen_trains_on_packs_with_the_logits_of_single_samples(stored):
    assert len(QWEN.splitlines()) <= 25
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=2, learning_rate=3e-3, eval_strategy="epoch", **quiet
    )
    model, trained = tiny_qwen(), []
    hook = model.register_forward_pre_hook(
        lambda _, __, given: trained.extend(
            given["input_ids"][given["position_ids"][0] == 0].sub(4).tolist() * model.training
        ),
        with_kwargs=True,
    )
    processor = transformers.Qwen2VLImageProcessor(min_pixels=4 * 28**2, max_pixels=1280 * 28**2)
    names = stored | {"model": model, "image_processor": processor, "arguments": arguments}
    exec(
        QWEN.replace("8192", "64")
        .replace("\nTrainer(", "\n(trainer := Trainer(")
        .replace(").train()", ")).train()"),
        names,
    )

    hook.remove()
    keys = sorted(map(int, names["train_data"].keys()))
    assert sorted(trained[: len(keys)]) == sorted(trained[len(keys) :]) == keys
    losses = [
        entry["eval_loss"] for entry in names["trainer"].state.log_history if "eval_loss" in entry
    ]
    assert len(losses) == 2 and all(map(math.isfinite, losses))

    everything = sp.ValStream(
        "tokens/manifest.json", buckets=sp.Packs("tokens", 64), **names["common"]
    )
    with sp.Loader(everything, num_workers=0) as loader:
        result = names["trainer"].predict(loader)
        everything.batch_transform = None
        batches = list(loader)
    assert sum(len(batch["length"]) for batch in batches) == 40 > 2 * len(batches)
    for batch, logits in zip(batches, torch.from_numpy(result.predictions), strict=True):
        parts = logits[: batch["cu_seqlens"][-1]].split(batch["length"].tolist())
        for number, packed in zip(map(int, batch["__key__"]), parts, strict=True):
            with torch.no_grad():
                expected = model.eval()(**alone(names, number)).logits[0]
            torch.testing.assert_close(packed, expected, atol=1e-4, rtol=0)
    names["train"].close()
    names["val"].close()


def test_text_alone_has_the_keys_of_the_stock_collator(stored):
    exec(TEXT.replace("8192", "64"), stored)
    ours = next(iter(stored["text"]))
    rows = ours["input_ids"][0].split(ours["cu_seq_lens_q"].diff().tolist())
    stock = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    torch.testing.assert_close(ours, dict(stock([{"input_ids": row.tolist()} for row in rows])))
    assert len(rows) > 2
    run_commands(*examples(PAGE, "sh"))


class Encoder(torch.nn.Module):
    """The least of a NaViT: attention within each image, and a mean over its patches."""

    def __init__(self):
        super().__init__()
        self.embed, self.place = torch.nn.Linear(768, 10), torch.nn.Linear(2, 10)
        self.seen = []

    def forward(self, patches, row, column, cu_seqlens):
        tokens = self.embed(patches) + self.place(torch.stack([row, column], 1).float())
        lengths = cu_seqlens.diff().tolist()
        self.seen += zip(*(own.split(lengths) for own in (patches, row, column)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.stack([attend(x, x, x).mean(0) for x in tokens.split(lengths)])


def test_images_alone_are_packed_with_the_place_of_each_patch():
    sp.build_manifest(write_shards("photos", 60, 2), "train.json")
    encoder = Encoder()
    before, optimizer = encoder.embed.weight.clone(), torch.optim.SGD(encoder.parameters(), 0.1)
    names = {"sp": sp, "torch": torch, "device": "cpu", "encoder": encoder, "optimizer": optimizer}
    exec(NAVIT.replace("1024", "64"), names)
    assert not before.equal(encoder.embed.weight)

    rebuilt = set()
    for patches, rows, columns in encoder.seen:
        image = torch.zeros(3, 16 * (rows.max() + 1), 16 * (columns.max() + 1))
        for patch, top, left in zip(patches, 16 * rows, 16 * columns, strict=True):
            image[:, top : top + 16, left : left + 16] = 255 * patch.view(3, 16, 16)
        rebuilt |= {own.round().byte().numpy().tobytes() for own in (image, image.flip(2))}
    for batch in sp.ValStream("train.json", batch_size=60, crop=names["photos"].crop):
        assert all(image.numpy().tobytes() in rebuilt for image in batch["image"])
