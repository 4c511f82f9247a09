import random
from pathlib import Path

from tests.data.support import prepare, told
from tests.support.models import tiny_tokenizer


def test_splitting_loses_and_repeats_no_token():
    draw, tokenizer = random.Random(0), tiny_tokenizer()
    for limit in (3, 4, 8, 33):
        lengths = [*range(max(limit - 3, 1), limit + 2), *(draw.randint(1, 5 * limit) for _ in range(20))]
        texts = ["".join(draw.choices("abcé", k=length)) for length in lengths]
        train = prepare([{"text": text} for text in texts], overlong="split", max_seq_len=limit).train
        pieces = [train[index][0] for index in range(len(train))]
        assert train.longest_sequence == limit
        for number, text in enumerate(texts):
            own = [piece for piece, row in zip(pieces, train.row_numbers, strict=True) if row == number]
            whole = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
            assert [id_ for piece in own for id_ in piece.ids[piece.is_target]] == whole[1:]
            # Each piece starts with BOS, and then each target follows the token before it in the document.
            assert {(piece.ids[0], piece.is_target[0]) for piece in own} == {(tokenizer.bos_token_id, False)}
            assert [id_ for piece in own for id_ in piece.ids[1:-1]] == whole[1:-1]


def test_a_split_document_is_held_out_whole():
    for name in "abcd":
        Path(f"{name}.md").write_text(name * 30)
    data = prepare("*.md", overlong="split", max_seq_len=8, eval_fraction=0.25)
    train, held = ({own.place(at).split()[0] for at in range(len(own))} for own in (data.train, data.evals["eval"]))
    assert (len(train), len(held), len(train | held)) == (3, 1, 4)


def test_truncation_tells_the_share_of_targets_that_is_lost():
    data = prepare([{"text": "a" * 14}, {"text": "b" * 4}], max_seq_len=6, overlong="truncate")
    assert told(data, "50.0% of the target tokens are lost, 10 of 20", "overlong: split")
    data = prepare([{"prompt": "q", "response": "a" * 7}], max_seq_len=8, overlong="split")
    assert told(data, "cuts only `text` rows")
    assert told(data, "25.0% of the target tokens are lost")
