"""The base model's files that an export carries: generation config, tokenizer, licence and multimodal processors."""

from collections.abc import Iterable
from contextlib import suppress

from llmft.errors import ModelError
from llmft.io import console
from llmft.io.repository import HubUnreachable, Repository
from llmft.model.loading.base import GENERATION_CONFIG

LICENCE_FILES = (
    *(f"{stem}{suffix}" for stem in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md")),
    *("LICENCE", "LICENSE-MODEL", "LICENSE_MODEL", "MODEL_LICENSE", "COPYING", "USE_POLICY.md", "USAGE_POLICY"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)


def prefetch_base_files(repository: Repository) -> None:
    """Caches these files while the Hub can be reached, so that the run can later be exported without it."""
    with suppress(ModelError):  # Training needs none of them.
        for name in (GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES, *LICENCE_FILES):
            repository.find(name)


def read_those_present(repository: Repository, names: Iterable[str], kind: str) -> dict[str, bytes]:
    """Reads those of the named files that the repository has. Warns if the Hub cannot be reached to say which."""
    files = {}
    is_reachable = True
    for name in names:
        try:
            path = repository.find(name) if is_reachable else repository.cached(name)
        except HubUnreachable:
            console.warn(f"the Hub cannot be reached, so the export may lack some of {repository.name}'s {kind} files")
            is_reachable = False
            continue
        if path:
            files[name] = path.read_bytes()
    return files
