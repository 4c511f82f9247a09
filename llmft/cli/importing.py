"""`llmft import`: writes the recipe that trains what another tool's config does."""

import shlex
import textwrap
from pathlib import Path

from llmft.cli.recipes import write_new
from llmft.config.importing.axolotl import port_axolotl
from llmft.config.importing.llama_factory import port_llama_factory
from llmft.config.importing.port import Keys, Port, tool_of
from llmft.config.importing.trl import port_trl
from llmft.config.loader import recipe_from_keys
from llmft.config.yaml_parsing import as_file, literal, read_yaml
from llmft.errors import RecipeError
from llmft.io import console

_IMPORTERS = {"axolotl": port_axolotl, "LLaMA-Factory": port_llama_factory, "TRL": port_trl}


def import_config(path: Path, out: Path | None, gpus: int) -> None:
    config = read_yaml(path)
    if (tool := tool_of(config)) is None:
        raise RecipeError(f"{path} is not a training config of axolotl, LLaMA-Factory or TRL: it names no base model.")
    port = Port()
    try:
        _IMPORTERS[tool](port, Keys(config, port), gpus)
    except (TypeError, AttributeError) as error:
        raise RecipeError(f"{path} has a value of a type that {tool} does not take: {error}") from None
    if port.refusals:
        listed = "".join(f"\n  {refusal}." for refusal in port.refusals)
        raise RecipeError(
            f"llmft would not train what {path} says. Change or remove these keys in a copy, and import that:{listed}"
        )
    recipe = literal(port.recipe)
    try:
        recipe_from_keys(recipe)
    except RecipeError as error:
        raise RecipeError(f"the recipe for {path} would not be valid: {error}") from None

    notes = "\n".join(
        textwrap.fill(text, 116, initial_indent="- ", subsequent_indent="  ")
        for text in dict.fromkeys(port.differences)
    )
    comment = textwrap.indent(f"Imported from {tool}.\n{notes}", "# ")
    target = out or Path(f"{path.stem}-llmft.yaml")
    write_new(target, f"{comment}\n\n{as_file(recipe)}".encode())
    if port.not_needed:
        console.say(f"Not needed: {', '.join(port.not_needed)}")
    console.say(f"{notes}\nWrote {target}. Check its data with: llmft data {shlex.quote(str(target))}")
