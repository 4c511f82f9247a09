"""`llmft recipes`: lists the recipes and examples that come with llmft, and copies one out."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

from llmft.errors import RecipeError, StorageError, did_you_mean
from llmft.io import console, storage

_PACKAGE = Path(__file__).resolve().parents[1]
_OTHER_FILES = {
    "notebook": ("recipes/notebook.ipynb", "A notebook that trains, evaluates and exports.", "jupyter lab {}"),
    "slurm": ("scripts/train.slurm", "A Slurm script that requeues itself.", "sbatch --nodes=2 {} recipe.yaml"),
}
"""Each has its path in a checkout, its description, and the command that uses it."""


def _shipped(path: str) -> Path:
    """A wheel has these files inside the package, and a checkout beside it."""
    return _PACKAGE / path if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / path


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_shipped("recipes").glob("*.yaml"))}


def list_recipes() -> None:
    rows = []
    for name, path in shipped_recipes().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        title = first_line.removeprefix("#").strip() if first_line.startswith("#") else ""
        rows.append([name, title])
    rows += [[name, title] for name, (_, title, _) in _OTHER_FILES.items()]
    indent = " " * (max(len(name) for name, _ in rows) + 2)
    width = max(shutil.get_terminal_size((120, 0)).columns, 60)
    for name, title in rows:
        console.say(textwrap.fill(title, width, initial_indent=name.ljust(len(indent)), subsequent_indent=indent))
    console.say("\nCopy one out with: llmft recipes NAME [OUT]")


def copy_recipe(name: str, out: Path | None) -> None:
    choices = {known: (path, "llmft train {}") for known, path in shipped_recipes().items()}
    choices |= {known: (_shipped(path), command) for known, (path, _, command) in _OTHER_FILES.items()}
    chosen = next((choice for known, choice in choices.items() if name in (known, choice[0].name)), None)
    if chosen is None:
        raise RecipeError(
            f"there is no recipe '{name}'.{did_you_mean(name, choices) or ' `llmft recipes` lists them.'}"
        )
    source, command = chosen
    target = Path(source.name) if out is None else out
    if out is not None and out.is_dir():
        target = out / source.name
    write_new(target, source.read_bytes())
    written = [str(target), *(_copy_what_it_names(source) if source.suffix == ".yaml" else ())]
    console.say(f"Wrote {', '.join(written)}. Read it, then run: {command.format(shlex.quote(str(target)))}")


def _copy_what_it_names(recipe: Path) -> list[str]:
    """Copies the data and the code that a recipe names under `recipes/` to that path here, where it is missing."""
    copied = []
    for stem in sorted(set(re.findall(r"\brecipes[/.](\w+)", recipe.read_text(encoding="utf-8")))):
        for path in [*recipe.parent.glob(f"{stem}.jsonl"), *sorted(recipe.parent.glob(f"{stem}/*.py"))]:
            target = path.relative_to(recipe.parent.parent)
            if not target.exists():
                storage.make_folder(str(target.parent))
                write_new(target, path.read_bytes())
                copied.append(str(target))
    return copied


def write_new(target: Path, content: bytes) -> None:
    try:
        with target.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise StorageError(f"{target} already exists. Give another OUT, or remove it.") from None
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}. Give another OUT.") from None
