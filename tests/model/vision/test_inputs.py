"""The trial on a tiny model sees what can go wrong with packed images, and packing tells images apart."""

import random
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig, AutoTokenizer

from llmft.config.model import Model
from llmft.data.images.processor import ImageProcessor
from llmft.distributed.topology import Topology
from llmft.engine.packing import computed_tokens, pack
from llmft.errors import ModelError
from llmft.layout.trials import prove_cache, prove_shortcuts
from llmft.model.forward import portable_attention
from llmft.model.forward.attention import PACKED, PackedMask
from llmft.model.probing.tiny_model import TinyModel
from llmft.model.vision.inputs import Vision
from llmft.types.examples import Image, Tokens
from llmft.types.microbatch import PackingRules


def tiny_copy(base):
    config = AutoConfig.from_pretrained(base)
    processor = ImageProcessor.of(Model(pretrained_model_name_or_path=str(base)), AutoTokenizer.from_pretrained(base))
    return config, TinyModel.of(config, False, as_wrapper=True).with_images(config, processor)


def test_the_trial_catches_wrong_positions(vlm, monkeypatch):
    config, tiny = tiny_copy(vlm("Qwen3-VL"))
    shortcuts, notices = prove_shortcuts(config, tiny)
    assert shortcuts.packs and not notices
    assert prove_cache(tiny, shortcuts, False, Topology(), None).attention == PACKED

    monkeypatch.setattr(Vision, "shift_after", lambda self, images: 0)
    assert prove_cache(tiny, shortcuts, False, Topology(), None) == "it gives other results"
    with pytest.raises(ModelError, match="it gives other results"):
        prove_shortcuts(config, tiny)


def test_the_trial_catches_lost_attention_within_an_image(vlm, monkeypatch):
    config, tiny = tiny_copy(vlm("Gemma 3"))
    monkeypatch.setattr(portable_attention, "_LARGEST_KEPT_MASK", 0)  # as in a long row, whose queries run in tiles
    monkeypatch.setattr(portable_attention, "_TILE_SCORES", {"cpu": 1})
    monkeypatch.setattr(portable_attention, "_FEWEST_TILE_QUERIES", 3)
    shortcuts, notices = prove_shortcuts(config, tiny)
    assert shortcuts.packs and not notices
    assert prove_cache(tiny, shortcuts, False, Topology(), None).attention == PACKED

    monkeypatch.setattr(PackedMask, "offsets", property(lambda self: [0] * len(self.segments)))
    shortcuts, _ = prove_shortcuts(config, tiny)
    assert not shortcuts.packs


@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_finds_its_own_images_in_a_packed_row(seed):
    rng = random.Random(seed)

    def sequence():
        ids, images = [], []
        for _ in range(rng.randint(1, 3)):
            ids += [rng.choice([1, 2])] * rng.choice([0, 9])
            images.append(Image(rng.choice("ab") * 32, "", (1, 1), {}, len(ids), len(ids) + 10))
            ids += [7] * 10 + [3]
        return Tokens(np.array([*ids, 4], np.int32), np.arange(len(ids) + 1) == len(ids), images=tuple(images))

    sequences = [sequence() for _ in range(8)]
    row = pack([(tokens,) for tokens in sequences], range(8), PackingRules())
    for tokens, end in zip(sequences, row.predict_at[row.target_prediction].tolist(), strict=True):
        before_it = [span for span in row.images.spans if span.start <= end < span.reach]
        assert [span.image for span in before_it] == list(tokens.images)
        assert [row.position_ids[0, span.start] for span in before_it] == [image.start for image in tokens.images]

    first = sequences[0]
    other = replace(first, images=(replace(first.images[0], digest="c" * 32), *first.images[1:]))
    length = len(first.ids) - 1
    assert computed_tokens([(first, first)], PackingRules()) == length
    assert computed_tokens([(first, other)], PackingRules()) == 2 * length - first.images[0].start
