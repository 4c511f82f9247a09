"""Where texts are joined: a prompt to its response, a text to its EOS, and the windows of a long text."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from llmft.data.encode import long_texts
from tests.data.support import learned, prepare

WORDS = ["Colour:", "blue", "red", "the", "12", "=====", "é", "\n", "  ", "\n\n"]


def sentencepiece(style):
    """Llama 2's two forms, which both put a space before every text."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<unk>"], show_progress=False)
    backend.train_from_iterator([*WORDS, "\ue000 0 . a b"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_the_ids_decode_to_the_prompt_and_the_response(style):
    tokenizer = sentencepiece(style)
    pairs = [(f"Colour:{end}", f"{start}blue") for end in ("", " ", "\n") for start in ("", " ", "\n", "  ")]
    train = prepare([{"prompt": prompt, "response": response} for prompt, response in pairs], tokenizer).train
    for index, (prompt, response) in enumerate(pairs):
        (tokens,) = train[index]
        assert tokenizer.decode(tokens.ids, skip_special_tokens=True) == prompt + response
        assert tokens.ids[~tokens.is_target].tolist() == tokenizer(prompt).input_ids


@pytest.mark.parametrize("end", ["", "\n", " \n\n"])
def test_a_text_with_its_own_eos_gets_no_second(end):
    assert learned([{"text": f"a</s>{end}"}]) == [f"<s>⟦a</s>{end}⟧"]
    assert learned([{"prompt": "q", "response": f"a</s>{end}"}]) == [f"<s>q⟦a</s>{end}⟧"]
    assert learned([{"text": f"a</s>{end}b"}]) == [f"<s>⟦a</s>{end}b</s>⟧"]


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_a_long_text_gets_the_tokens_that_it_would_get_whole(monkeypatch, style):
    monkeypatch.setattr(long_texts, "WINDOW", 400)
    monkeypatch.setattr(long_texts, "_OVERLAP", 90)
    draw, tokenizer = random.Random(0), sentencepiece(style)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(50, 900))) for _ in range(30)] + ["=" * 3001]
    for text, (ids, offsets) in zip(texts, long_texts.encode_texts(tokenizer, texts, with_offsets=True), strict=True):
        whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert ids.tolist() == whole.input_ids
        assert list(map(tuple, offsets)) == whole.offset_mapping
