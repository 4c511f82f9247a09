"""Tiny vision-language models with their processors, rows with images, and the plain loop's view of both."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

from tests.support.models import tiny_tokenizer
from tests.support.published import FAMILIES as PUBLISHED
from tests.support.published import named_class, randomise
from tests.support.reference import LORA, write_recipe
from tests.support.running import write_jsonl

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "pixels": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    | {"size": {"shortest_edge": 64, "longest_edge": 1024}},
    "tower": {"patch_size": 4},
}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_GEMMA4 = {
    "tokens": _GEMMA_TOKENS
    | {"video_token": "<|video|>", "audio_token": "<|audio|>"}
    | {"boa_token": "<boa>", "eoa_token": "<eoa>"},
    "written": "<soft>",
    "processor": {"processor_class": "Gemma4Processor"},
    "pixels": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "pooling_kernel_size": 2}
    | {"max_soft_tokens": 70},
    "tower": {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 64},
}
_SMOLVLM = (
    "Idefics3ForConditionalGeneration",
    {
        "text_config": PUBLISHED["Mistral 3"][1]["text_config"] | {"model_type": "llama"},
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        "scale_factor": 2,
        "pad_token_id": 1,
    },
)
FAMILIES = {
    "Qwen3-VL": _QWEN | {"tower": {"patch_size": 4, "depth": 2, "deepstack_visual_indexes": [0, 1]}},
    "Qwen3.5": _QWEN,
    "Gemma 3": {
        "tokens": _GEMMA_TOKENS,
        "written": "<boi>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}},
        "tower": {"patch_size": 7},
        "config": {"mm_tokens_per_image": 16},
    },
    "Gemma 4 26B": _GEMMA4 | {"text": {"use_bidirectional_attention": "vision"}},
    "Gemma 4 E2B": _GEMMA4,
    "Mistral 3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "written": "[IMG]",
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        "pixels": {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 32}},
        "tower": {"patch_size": 4, "image_size": 32},
    },
    "SmolVLM": {
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
        | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"},
        "written": "<image>",
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "pixels": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
        "tower": {"patch_size": 4, "image_size": 16},
    },
}


@torch.random.fork_rng(devices=[])
def save_vlm(folder, family):
    parts = FAMILIES[family]
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", parts["written"]))
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=parts["tokens"])
    tokenizer.save_pretrained(folder)

    architecture, settings = json.loads(json.dumps(PUBLISHED.get(family, _SMOLVLM)))
    settings = {key: value for key, value in settings.items() if "_token_i" not in key} | parts.get("config", {})
    settings["vision_config"] |= parts["tower"]
    sizes = {key: 272 for key in ("vocab_size", "vocab_size_per_layer_input") if key in settings["text_config"]}
    settings["text_config"] |= sizes | parts.get("text", {})
    model_class = getattr(transformers, architecture)
    config = model_class.config_class.from_dict(settings)
    for name, token in parts["tokens"].items():
        if hasattr(config, f"{name}_id"):
            setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    randomise(model_class(config), family).save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(parts["processor"]))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(parts["pixels"]))
    return folder


def plain_processor(folder):
    """What `AutoProcessor` gives, but without the parts for video and audio, which would need torchvision."""
    named = getattr(transformers, json.loads(Path(folder, "processor_config.json").read_text())["processor_class"])
    unchecked = type(named.__name__, (named,), {"check_argument_for_proper_class": lambda *arguments: None})
    absent = {part: False for part in named.get_attributes() if part not in ("tokenizer", "image_processor")}
    return unchecked.from_pretrained(folder, **absent)


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def image_rows(count=13):
    """Images of one size and of others, one that several rows ask about, two in a row, later turns, and plain text."""
    rng = random.Random(0)
    Path("images").mkdir(exist_ok=True)
    for number, size in enumerate([(24, 16), (24, 16), (16, 32), (32, 32)]):
        noise(number, size).save(f"images/{number}.png")

    def turn(*numbers):
        question = [{"type": "image", "path": f"images/{number}.png"} for number in numbers]
        question.insert(rng.randint(0, 1) if len(numbers) > 1 else len(question), _text(rng))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": [_text(rng)]}]

    kinds = [turn(0), turn(1), turn(0), turn(), turn(2, 0) + turn(3), turn(), turn(), turn(), turn(), turn(1)]
    kinds += [turn() + turn(2), turn(0, 1), turn(0)]
    return [{"messages": messages} for messages in kinds[:count]]


def _text(rng):
    return {"type": "text", "text": " ".join(rng.choice(["ab", "cde", "f"]) for _ in range(rng.randint(1, 4)))}


def write_image_recipe(base, lora=LORA, rows=None, **keys):
    dataset = {"path": "train.jsonl", "shuffle": False}
    options = {"train_loader": {"dataset": dataset}, "max_seq_len": 400, "device_train_microbatch_size": 2}
    recipe = write_recipe(base, lora, **options | keys)
    write_jsonl("train.jsonl", rows or image_rows())
    return recipe


def _opened(part):
    return {"type": "image", "image": Image.open(part["path"]).convert("RGB")} if "path" in part else part


def plain_inputs(processor, messages, **options):
    messages = json.loads(json.dumps(messages), object_hook=_opened)
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, processor_kwargs={"add_special_tokens": False}, **options)


def answer_log_probs(model, processor, messages):
    """The log-probability of each token of each answer, from the model's own forward on its own processor's output."""
    inputs = plain_inputs(processor, messages)
    ids = inputs["input_ids"][0]
    is_target = torch.zeros(len(ids), dtype=torch.bool)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = plain_inputs(processor, messages[:index], add_generation_prompt=True)["input_ids"].shape[1]
            end = plain_inputs(processor, messages[: index + 1])["input_ids"].shape[1] - 1  # less the line break
            is_target[start:end] = True
    log_probs = model(**inputs, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[:, 0][is_target[1:]]


def image_loss(base):
    processor = plain_processor(base)

    def loss_of(model, tokenizer, rows):
        return -torch.cat([answer_log_probs(model, processor, row["messages"]) for row in rows]).mean()

    return loss_of


def plain_vlm(base, lora=None, weights=None):
    """`lora` is an adapter's folder or its settings. Only what is in `weights` trains."""
    model = named_class(base)
    if isinstance(lora, dict):
        model = get_peft_model(model, LoraConfig(**lora))
    elif lora:
        model = PeftModel.from_pretrained(model, lora, is_trainable=True)
    if weights:
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in weights)
    return model.eval()
