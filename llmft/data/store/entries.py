"""Finds each source of a data set in the token cache, and tokenises those that are not there."""

import hashlib
import json
import sys
from contextlib import redirect_stdout
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from llmft.config.data import DatasetKeys
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import HfTokenizer, tokenizer_digest
from llmft.data.images.files import state_of
from llmft.data.images.processor import ImageProcessor
from llmft.data.readers.file_search import find_files
from llmft.data.readers.preprocessing import Preprocessed, import_function
from llmft.data.readers.sources import Source
from llmft.data.readers.stored_rows import StoredRows
from llmft.data.store.builder import StoreBuilder
from llmft.data.store.cache import cache_folder, cache_key, fill_once
from llmft.data.wanted import Wanted
from llmft.errors import DataError, RecipeError
from llmft.io.records import scratch_folder
from llmft.objectives.base import RowKind

Entry = dict[str, Any]
"""A store's description, with its `folder`. It is plain JSON, so that one rank can send it to the others."""

_NOT_ABOUT_TOKENS = {
    *("shuffle", "shuffle_seed", "packing_ratio", "eval_fraction", "hold_out_by", "eos_token_id", "bos_token_id"),
    *("label", "weight", "max_examples"),
}
"""These keys of a data set change no token, so they are left out of the cache key."""


class EntryMaker:
    def __init__(
        self, recipe: Recipe, tokenizer: HfTokenizer, processor: ImageProcessor, day: date | None, positions: int | None
    ) -> None:
        self._processor = processor
        self._recipe = recipe
        self._tokenizer = tokenizer
        self._day = day
        self._positions = positions

    def entry(self, wanted: Wanted) -> Entry:
        """Returns the source's cache entry, tokenising the source first if it has none."""
        dataset = wanted.settings
        key = wanted.key
        objective = self._recipe.objective
        length_rule = wanted.length_rule(self._recipe)
        keeps_columns = bool(self._recipe.eval_metrics and (wanted.is_for_evaluation or dataset.eval_fraction))
        self._check_settings(dataset, key)
        # What a preprocessing_fn prints must not end up among the lines of `--json`.
        with cache_folder() as cache, scratch_folder(str(cache)) as downloads, redirect_stdout(sys.stderr):
            source = self._open_source(wanted, Path(downloads))
            commit = getattr(source, "commit", None)
            if isinstance(dataset.preprocessing_fn, str):
                function = import_function(dataset.preprocessing_fn, f"{key}.preprocessing_fn")
                source = Preprocessed(source, function, self._recipe.seed)
            make_builder = partial(
                StoreBuilder,
                source,
                self._tokenizer,
                self._processor,
                wanted,
                length_rule,
                objective,
                self._day,
                keeps_columns,
            )
            options = make_builder().options
            source_digest = source.digest(options)

            def write(folder: Path) -> None:
                make_builder().write(folder, self._positions)
                if source.digest(options) != source_digest:
                    raise DataError(
                        f"{key}: the rows of {source.name} changed while they were read. Start again once the files "
                        "are complete; a preprocessing_fn must give the same result each time."
                    )

            # The cache key covers the rows and not their revision, since a resume names a commit where the first start
            # did not.
            settings = [keys.model_dump(exclude={*_NOT_ABOUT_TOKENS, "hf_kwargs"}) for keys in wanted.ways_to_read]
            inputs = [source_digest, self._tokenizer_digest, settings, length_rule, self._recipe.model.processor_kwargs]
            name = cache_key([*inputs, objective.name, objective.rows.name, self._day, keeps_columns])
            description = fill_once(cache / name, write)
            if changes := self._changes_to_images(cache / name, description):
                name = cache_key([name, changes])
                description = fill_once(cache / name, write)
        # A source keeps its entry when it moves within a recipe, so the stored notices may name its old place.
        notices = [notice.replace(description["key"], key) for notice in description["notices"]]
        return description | {"folder": str((cache / name).absolute()), "notices": notices, "commit": commit}

    def _changes_to_images(self, folder: Path, description: dict[str, Any]) -> str | None:
        """Returns a digest of the present processor and image files, unless they are those that the entry was made of.

        They cannot be a part of an entry's name, since only reading the rows shows which files they mean.
        """
        if description["processor"] is None:
            return None
        is_current = description["processor"] == self._processor.digest
        digest = hashlib.sha256(self._processor.digest.encode())
        with (folder / "image_files").open() as lines:
            for line in lines:
                state = state_of(json.loads(line)[0])
                is_current &= state == line
                digest.update(state.encode())
        return None if is_current else digest.hexdigest()

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self._tokenizer)

    def _open_source(self, wanted: Wanted, downloads: Path) -> Source:
        dataset = wanted.settings
        key = wanted.key
        split = "test" if wanted.is_for_evaluation else "train"
        if dataset.rows:
            return StoredRows.named(dataset.rows, f"{key}.rows")
        if not dataset.path:
            from llmft.data.readers.hf_sources import hf_source  # Importing `datasets` takes a second.

            return hf_source(dataset, split, key, self._recipe.model.use_auth_token, downloads)
        wants_documents = bool(dataset.sample_by) or dataset.overlong == "split"
        loaders = () if wanted.is_for_evaluation else self._recipe.eval_loader
        eval_paths = [path for loader in loaders for source in loader.dataset.sources for path in source.path or ()]
        return find_files(dataset.path, f"{key}.path", downloads, split, wants_documents, eval_paths)

    def _check_settings(self, dataset: DatasetKeys, key: str) -> None:
        for name in ("eos_token_id", "bos_token_id"):
            stated = getattr(dataset, name)
            actual = getattr(self._tokenizer, name)
            if stated not in (None, actual):
                raise RecipeError(
                    f"{key}.{name} is {stated}, but the tokenizer's is {actual}. Remove the key, or set "
                    f"tokenizer.kwargs.{name.removesuffix('_id')}."
                )
        objective = self._recipe.objective
        if objective.rows != RowKind.SINGLE and dataset.target_prompts != "none":
            raise RecipeError(
                f"{key}.target_prompts has no meaning for {objective.name}, which learns from answers only. Remove it."
            )
