"""Rows with images, as other tools write them and as people save their photographs."""

import base64
import io
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from llmft import DataError
from llmft.config.model import Model
from llmft.data.images import files
from llmft.data.images.processor import ImageProcessor
from llmft.data.readers.rows import BadRow
from tests.data.support import DPO, assistant, prepare, user
from tests.support.running import llmft, write_jsonl
from tests.support.vision import noise, plain_inputs, plain_processor, write_image_recipe

QUESTION = "What is it?"
TEXT = {"type": "text", "text": QUESTION}
ANSWER = assistant("Noise.")


def saved(picture, format_="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format_, **options)
    return file.getvalue()


PNG = saved(noise(0))
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture
def read(vlm):
    """`read(rows)` prepares the rows for a tiny Gemma 3, from a file in another folder than the working one."""
    Path("data").mkdir()
    Path("data/a.png").write_bytes(PNG)
    noise(1).save("data/b.png")

    def prepared(rows, family="Gemma 3", keys=None, **dataset):
        base = vlm(family)
        source = write_jsonl("data/rows.jsonl", rows) if isinstance(rows, list) else rows
        keys = {"model": {"pretrained_model_name_or_path": str(base)}, **(keys or {})}
        return prepare(source, AutoTokenizer.from_pretrained(base), keys, **{"chat": None} | dataset)

    return prepared


def with_part(part):
    return {"messages": [user([part, TEXT]), ANSWER]}


SPELLINGS = {
    "transformers": with_part({"type": "image", "path": "a.png"}),
    "axolotl": with_part({"type": "image", "base64": BASE64}),
    "Qwen": with_part({"type": "image", "image": "a.png"}),
    "OpenAI": with_part(
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "low"}}
    ),
    "Responses": with_part({"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"}),
    "Anthropic": with_part({"type": "image", "source": {"type": "base64", "data": BASE64}}),
    "Gemini": with_part({"inlineData": {"mimeType": "image/png", "data": BASE64}}),
    "TRL": with_part({"type": "image", "text": None}) | {"images": ["a.png"]},
    "TRL without a place": {"messages": [user(QUESTION), ANSWER], "image": "a.png"},
    "LLaMA-Factory": {"messages": [user(f"<image>{QUESTION}"), ANSWER], "images": ["a.png"]},
    "LLaVA": {"conversations": [{"from": "human", "value": f"<image>{QUESTION}"}, ANSWER], "image": "a.png"},
    "Alpaca": {"instruction": f"<image>{QUESTION}", "output": "Noise.", "images": '["a.png"]'},
    "prompt": {"prompt": QUESTION, "response": "Noise.", "image_path": " ./a.png "},
}


def test_every_spelling_gives_the_processors_own_tokens(read, vlm):
    train = read(list(SPELLINGS.values())).train
    assert dict(zip(SPELLINGS, train.digests, strict=True)) == dict.fromkeys(SPELLINGS, train.digests[0])
    (tokens,) = train[0]
    messages = with_part({"type": "image", "path": "data/a.png"})["messages"]
    assert tokens.ids.tolist() == plain_inputs(plain_processor(vlm("Gemma 3")), messages)["input_ids"][0].tolist()
    assert AutoTokenizer.from_pretrained(vlm("Gemma 3")).decode(tokens.ids[tokens.is_target]) == "Noise.<|im_end|>"


def test_tables_and_data_sets_give_the_same_example(read):
    expected = read([SPELLINGS["prompt"]]).train.fingerprint
    table = datasets.Dataset.from_list([{"question": QUESTION, "answer": "Noise.", "photo": {"bytes": PNG}}])
    table = table.cast_column("photo", datasets.Image())
    table.to_parquet("rows.parquet")
    table.save_to_disk("saved")
    Path("data/rows.csv").write_text(f"question,answer,photo\n{QUESTION},Noise.,a.png\n")
    columns = {"prompt": "question", "response": "answer", "images": "photo"}
    assert read("rows.parquet", columns=columns).train.fingerprint == expected
    assert read("data/rows.csv", columns=columns).train.fingerprint == expected
    data = read(None, hf_name="saved", columns=columns)
    assert data.train.fingerprint == expected
    Path("turning.py").write_text(
        "def turn(row):\n    return {'prompt': row['question'], 'response': 'a', 'image': row['photo'].rotate(180)}"
    )
    turned = read(None, hf_name="saved", preprocessing_fn="turning:turn")
    pixels, other = (own.processor.inputs(*own.train[0][0].images)["pixel_values"] for own in (data, turned))
    assert (pixels.flip(-1, -2) - other).abs().max() < 0.02


def test_photographs_are_decoded_as_a_viewer_shows_them():
    picture = noise(0)
    grey = np.asarray(picture.convert("L"))
    exif = Image.Exif()
    exif[0x0112] = 6
    half_clear = picture.convert("RGBA")
    half_clear.paste((9, 9, 9, 0), (0, 0, 12, 16))
    half_white = picture.copy()
    half_white.paste("white", (0, 0, 12, 16))
    in_16_bits = Image.fromarray(grey.astype(np.uint16) * 257)
    cases = [
        (saved(picture.rotate(90, expand=True), exif=exif), picture),
        (saved(picture.convert("CMYK"), "TIFF"), picture),
        (saved(half_clear), half_white),
        (saved(half_clear, "WEBP", lossless=True), half_white),
        (saved(Image.new("P", (4, 4)), "GIF", transparency=0), Image.new("RGB", (4, 4), "white")),
        (saved(in_16_bits), picture.convert("L").convert("RGB")),
        (saved(in_16_bits, "TIFF"), picture.convert("L").convert("RGB")),
    ]
    for content, expected in cases:
        assert np.array_equal(files.decode(content, "it"), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PNG[:200], "is damaged"),
        (b"", "none of the formats"),
        (saved(noise(0), "EPS"), "none of the formats"),
        (saved(noise(0), "TIFF", save_all=True, append_images=[noise(1)]), "several frames"),
        (saved(Image.new("F", (4, 4)), "TIFF"), "no fixed range"),
        (b"P4 9000 9000 ", "more than the limit of 80,000,000 pixels"),
        (b"P4 90000 90000 ", "more than the limit of 80,000,000 pixels"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_decoded_is_refused(content, message):
    with pytest.raises(BadRow, match=message):
        files.decode(content, "it")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (with_part({"type": "image", "path": "gone.png"}), "gone.png' does not exist"),
        (with_part({"type": "image", "path": "."}), "is not a file"),
        (with_part({"type": "image", "path": "rows.jsonl"}), "none of the formats"),
        (with_part({"type": "image", "url": "https://example.com/a.png?key=1"}), "a.png' is an address on the web"),
        (with_part({"type": "image", "base64": "not base64!"}), "not valid base64"),
        (with_part({"type": "video", "path": "a.mp4"}), "'video'; only text and images"),
        (with_part({"type": "image"}), "have 0, but its messages have 1 places"),
        (SPELLINGS["LLaMA-Factory"] | {"images": ["a.png", "b.png"]}, "have 2, but its messages have 1 places"),
        (SPELLINGS["LLaMA-Factory"] | {"images": []}, "has the mark <image>, but no image"),
        (SPELLINGS["prompt"] | {"audios": ["a.wav"]}, "'audios', and only text and images"),
        (SPELLINGS["prompt"] | {"prompt": "<boi>"}, "spells out <boi>"),
        (SPELLINGS["prompt"] | {"response": "<soft>"}, "spells out <soft>"),
        ({"prompt": "<soft>", "response": "a"}, "spells out the token"),
        ({"text": "A caption.", "image": "a.png"}, "images need a prompt and an answer"),
        ({"messages": [user("Draw."), assistant([{"type": "image", "path": "a.png"}])]}, "an answer has an image"),
        (SPELLINGS["prompt"] | {"image_path": ["a.png"] * 101}, "limit of 100 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_line(read, row, message):
    with pytest.raises(DataError, match=r"rows\.jsonl, line 2: ") as refusal:
        read([SPELLINGS["prompt"], row])
    assert message in str(refusal.value)


def test_a_mark_is_only_text_in_a_file_without_images(read):
    row = {"prompt": "What does <image> do in SVG?", "response": "It embeds one."}
    assert read([row]).processor is None
    with pytest.raises(DataError, match="line 1: the row has the mark"):
        read([row, SPELLINGS["prompt"]])


def test_images_are_left_out_only_on_request(read, tiny):
    assert read([SPELLINGS["prompt"]], columns={"response": "response"}).processor
    assert read([SPELLINGS["prompt"]], ignore_images=True).processor is None
    for name in ("prompt", "transformers"):
        with pytest.raises(DataError, match="the model has no processor for images"):
            read([SPELLINGS[name]], keys={"model": {"pretrained_model_name_or_path": str(tiny())}})


def test_an_image_is_never_cut_and_never_a_target(read):
    turn = [user("<image>"), ANSWER]
    row = {"messages": turn * 2, "images": ["a.png", "b.png"]}
    (whole,) = read([row], target_prompts="all").train[0]
    assert not any(whole.is_target[image.start : image.stop].any() for image in whole.images)
    second = whole.images[1]
    (cut,) = read([row], max_seq_len=second.start + 3, overlong="truncate").train[0]
    assert (len(cut.ids), cut.images) == (second.start, whole.images[:1])


def test_the_cache_notices_a_changed_a_restored_and_a_supplied_image(read):
    rows = [SPELLINGS["prompt"], SPELLINGS["prompt"] | {"image_path": "late.png"}]
    first = read(rows, skip_bad_rows=True).train
    before = os.stat("data/a.png")
    noise(5).save("data/a.png")
    os.utime("data/a.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = read(rows, skip_bad_rows=True)
    assert changed.train.fingerprint != first.fingerprint
    with pytest.raises(DataError, match="has changed since the run started"):
        changed.processor.inputs(*first[0][0].images)
    Path("data/a.png").write_bytes(PNG)
    assert read(rows, skip_bad_rows=True).train.fingerprint == first.fingerprint
    Path("data/late.png").write_bytes(PNG)
    assert len(read(rows, skip_bad_rows=True).train) == 2


def test_all_questions_about_an_image_are_held_out_together(read):
    for number in range(8):
        noise(number).save(f"data/{number}.png")
    rows = [{"prompt": f"{at // 8}?", "response": "a", "image": f"{at % 8}.png"} for at in range(24)]
    data = read(rows, eval_fraction=0.25)
    sides = [{own[at][0].images[0].digest for at in range(len(own))} for own in (data.train, data.evals["eval"])]
    assert list(map(len, sides)) == [6, 2] and sides[0].isdisjoint(sides[1])


def test_a_pair_and_many_rows_on_all_cores(read):
    rows = [with_part({"type": "image", "base64": BASE64}) | {"rejected_response": f"No {at}."} for at in range(90)]
    data = read(rows, keys=DPO)
    chosen, rejected = data.train[89]
    assert chosen.images == rejected.images and bytes(rejected.images[0].source) == PNG


def test_a_template_that_takes_only_parts_and_an_older_uploads_file(vlm, read):
    base = Path("base")
    base.mkdir()
    for file in vlm("SmolVLM").iterdir():
        (base / file.name).write_bytes(file.read_bytes())
    template = (base / "chat_template.jinja").read_text().replace("m.content is string", "false")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (base / "chat_template.jinja").unlink()
    config = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(config | {"processor_class": "Idefics3Processor"}))
    rows = [SPELLINGS["prompt"] | {"image_path": "data/a.png"}, {"prompt": "Hello", "response": "Hi"}]
    shown = llmft("data", write_image_recipe(base, rows=rows)).ok().stdout
    assert "(image a.png, 24x16, " in shown and "Hello<|im_end|>" in shown and "2 examples (1 with images)" in shown


def test_an_exports_settings_hold_in_the_files_of_qwen_as_published(vlm):
    base = Path("base")
    base.mkdir()
    for file in vlm("Qwen3-VL").iterdir():
        (base / file.name).write_bytes(file.read_bytes())
    config = base / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"min_pixels": 64, "max_pixels": 1024}))
    model = Model(pretrained_model_name_or_path="base", processor_kwargs={"max_pixels": 128})
    processor = ImageProcessor.of(model, AutoTokenizer.from_pretrained(base))
    for name, content in processor.as_files().items():
        (base / name).write_bytes(content)
    grid = plain_processor(base).image_processor([noise(0)])["image_grid_thw"].tolist()
    assert grid == processor.open(PNG).shapes["image_grid_thw"] == [[1, 2, 2]]
