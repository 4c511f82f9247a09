"""Writes the `Modelfile` with which Ollama prompts a GGUF file as training did.

Ollama's templates are in Go's language, so the chat template is run on a probe, and what it writes between the messages
is carried over.
"""

import json
import re

from llmft.data.chat.templates import Template
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.rows import BadRow
from llmft.data.rows.samples import alpaca_prompt
from llmft.export.serving import without_automatic_bos

_MARK = "llmftProbe"


def modelfile(gguf_name: str, tokenizer: HfTokenizer, trained: PromptFormat) -> str:
    """`tokenizer` is the export's, whose template has training's defaults."""
    lines = [f"FROM {json.dumps('./' + gguf_name, ensure_ascii=False)}"]
    if template := _go_template(tokenizer, trained):
        lines.append(f'TEMPLATE """{template}"""')
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]  # as in `llmft eval`
    lines += [
        f"PARAMETER stop {json.dumps(tokenizer.decode([id_]), ensure_ascii=False)}" for id_ in trained.stops(tokenizer)
    ]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: HfTokenizer, trained: PromptFormat) -> str | None:
    """Returns None for a chat template that does more than to put text between the messages."""
    if trained.kind != "chat":
        before, after = (alpaca_prompt(_MARK) if trained.kind == "alpaca" else _MARK).split(_MARK)
        return f"{_literal(before)}{{{{ .Prompt }}}}{_literal(after)}"

    def around(*roles: str) -> list[str]:
        text = Template(tokenizer, trained.day).render(
            [{"role": role, "content": _MARK} for role in roles], prompt=True
        )
        return list(map(_literal, re.split(_MARK, without_automatic_bos(tokenizer, text))))

    try:
        opening, after_user, after_answer, asking = around("user", "assistant", "user")
        before_system, after_system, _ = around("system", "user")
    except (BadRow, ValueError):
        return None
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{asking}{{{{ else }}}}{after_user}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}'
    )


def _literal(text: str) -> str:
    """Quotes text as a Go string, so that no system message can end the template or act in it."""
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\u0022") + " }}" if text else ""
