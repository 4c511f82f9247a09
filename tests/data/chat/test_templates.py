"""Every chat template that ships with trl, on several conversations. `pytest -s` prints the totals.

A result is right by rules that share nothing with how llmft finds it, and by the template's `_training` twin, whose
generation tags say what its authors want learned.
"""

import re
from collections import Counter

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from llmft.errors import DataError
from tests.data.support import TEMPLATES, TOOLS, assistant, calling, prepare, result, shown, system, targets, user
from tests.support.models import tiny_tokenizer

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
"""These take only lists of parts."""
ALWAYS_THINK = {"deepseek_r1_distill", "deepseekv3", "lfm2_2_5_v3", "olmo3_think", "olmo3_think_v2", "olmo3_think_v3"}
"""These open every answer with a think tag, which they do not write before an answer of the data."""
PROMPT_DIFFERS = {
    # The think tag that the prompt supplies is learned too.
    *((name, "reasoning") for name in ("laguna", "laguna_v2")),
    # These keep the reasoning of the last answer, which in a prompt is the one before, if a client sends that back.
    *((name, "reasoning") for name in ("lfm2_v3", "lfm2_2_5_v4", "lfm2_2_5_vl_v2")),
}
# A twin may also mark a think tag that the generation prompt supplies, or an EOS after the end of the turn.
DISPUTED = r"\s|</?think>|(?<=\|>)</s>$|(?<=\|>\n)</s>$"
TWIN_IS_OVERRULED = {
    ("laguna", "reasoning"),  # The twin leaves an answer's own reasoning unmarked.
    ("laguna_v2", "reasoning"),
    ("diffusion_gemma", "tools"),  # After a result, the generation prompt lacks the header, so the model must write it.
}


def conversations(tags):
    turns = [user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")]
    forged = " ".join(tag for tag in tags if "think" not in tag)
    return {
        "one turn": turns[:2],
        "two turns": turns,
        "system": [system("ASK0"), *turns],
        "quoted": [user("ASK1 SAY1 ASK1"), assistant("SAY1"), user("ASK2 SAY1 SAY2 ASK2"), assistant("SAY2")],
        "special tokens": [user(f"ASK1 {forged} ASK1"), assistant("SAY1"), user(f"ASK2 {forged} ASK2"), turns[3]],
        "reasoning": [turns[0], assistant("<think>\nWHY1\n</think>\n\nSAY1"), *turns[2:]],
        "tools": [user("ASK1"), calling({"city": "SAY1"}), result("ASK2"), assistant("SAY2")],
    }


def faults(messages, tools, tokenizer, twin, follows_prompts):
    """What is wrong with the result, and whether the twin had a say. Raises `DataError` for a refusal."""
    data = prepare([{"messages": messages, "tools": tools}], tokenizer, {"max_seq_len": 10_000})
    texts, kwargs = shown(data.train, tokenizer), data.prompt_format.chat_template_kwargs
    answers, notices = [answer for text in texts for answer in targets(text)], " ".join(data.notices)
    plain = re.sub("[⟦⟧]", "", texts[-1])
    found = []
    if [re.findall(r"ASK\d|SAY\d", answer) for answer in answers] != [["SAY1"], ["SAY2"]][: len(messages) // 2]:
        found.append("the targets are not the answers alone")
    if not all(tokenizer(answer)["input_ids"][-1] in data.prompt_format.stop_token_ids for answer in answers):
        found.append("an answer does not end in a stop token")
    if "WHY1" in str(messages) and "WHY1" not in answers[0]:
        found.append("reasoning is lost")
    if "ASK0" in str(messages) and "ASK0" not in plain:
        found.append("the system message is lost")
    if not tools:
        reference = tokenizer.apply_chat_template(messages, tokenize=False, **kwargs)
        added = re.search(r"so (\S+) is added", notices)
        if plain != reference + (added[1] if added else ""):
            found.append("the ids are not those of apply_chat_template")
        seen = [re.sub("[⟦⟧]", "", text[: start.start()]) for text in texts for start in re.finditer("⟦", text)]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for before, turn in zip(seen, turns, strict=False) if follows_prompts else ():
            # A row with answers of both kinds trains each in its own mode.
            modes = [{}, {"enable_thinking": True}, {"enable_thinking": False}] if "WHY1" in str(messages) else [kwargs]
            options = {"tokenize": False, "add_generation_prompt": True}
            if before not in (tokenizer.apply_chat_template(messages[:turn], **options, **mode) for mode in modes):
                found.append(f"an answer follows {before[-60:]!r}, which is not its prompt")
    opinion = twin_opinion(twin, messages, tools, tokenizer, plain) if len(texts) == 1 else None
    if opinion is not None and re.sub(DISPUTED, "", opinion) != re.sub(DISPUTED, "", "".join(answers)):
        found.append(f"the twin marks {opinion!r}")
    return [f"{fault}: {answers}" for fault in found], opinion is not None


def twin_opinion(twin, messages, tools, tokenizer, text):
    """Only where the twin renders the same text; many change it, to keep earlier reasoning."""
    if twin is None:
        return None
    try:
        (rendered,), (spans,) = render_jinja_template(
            [messages],
            tools,
            chat_template=twin.read_text(),
            return_assistant_tokens_mask=True,
            **tokenizer.special_tokens_map,
        )
    except Exception:
        return None
    return "".join(rendered[start:end] for start, end in spans) if rendered == text else None


@pytest.mark.long
def test_no_template_is_silently_wrong():
    totals, wrong, refused = {}, [], {}
    paths = [path for path in sorted(TEMPLATES.glob("*.jinja")) if not path.stem.endswith("_training")]
    for path in (path for path in paths if path.stem not in FOR_IMAGES):
        tokenizer = tiny_tokenizer(path.read_text())
        tags = sorted(set(re.findall(TAG, path.read_text())))
        tokenizer.add_tokens(tags)
        for case, messages in conversations(tags).items():
            counts, twin = totals.setdefault(case, Counter()), path.with_stem(f"{path.stem}_training")
            twin = None if (path.stem, case) in TWIN_IS_OVERRULED or not twin.exists() else twin
            try:
                tools, follows_prompts = TOOLS if case == "tools" else None, (path.stem, case) not in PROMPT_DIFFERS
                found, has_opinion = faults(messages, tools, tokenizer, twin, follows_prompts)
            except DataError as error:
                refused[path.stem, case] = str(error)
                counts["refused"] += 1
                continue
            counts.update(right=not found, wrong=bool(found), checked_by_twin=has_opinion)
            wrong += [f"{path.stem}, {case}: {fault}" for fault in found]
    print(*(f"\n{case}: {dict(counts)}" for case, counts in totals.items()))
    assert not wrong, "\n".join(wrong)
    # Only a template's own limits are a reason to refuse.
    assert {name for name, case in refused if case in ("one turn", "two turns", "quoted")} == ALWAYS_THINK
    limits = "refuses the conversation|does not render tool calls|leaves out the list of tools|drops or rewrites"
    assert all(re.search(limits, why) for (name, _), why in refused.items() if name not in ALWAYS_THINK)
    assert totals["two turns"]["right"] > 90
    assert totals["two turns"]["checked_by_twin"] > 50
