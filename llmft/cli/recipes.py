"""`llmft recipes`: lists the recipes that come with llmft, and copies one out."""

import shlex
from pathlib import Path

from llmft.errors import RecipeError, StorageError, did_you_mean
from llmft.io import console

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_recipes() -> dict[str, Path]:
    """Returns each recipe's path by name. A wheel has the recipes inside the package, and a checkout beside it."""
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def list_recipes() -> None:
    rows = []
    for name, path in shipped_recipes().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        title = first_line.removeprefix("#").strip() if first_line.startswith("#") else ""
        rows.append([name, title])
    console.say(console.table(rows, "ll"))
    console.say("\nCopy one out with: llmft recipes NAME [OUT]")


def copy_recipe(name: str, out: Path | None) -> None:
    recipes = shipped_recipes()
    if (source := recipes.get(name.removesuffix(".yaml"))) is None:
        raise RecipeError(
            f"there is no recipe '{name}'.{did_you_mean(name, recipes) or ' `llmft recipes` lists them.'}"
        )
    target = Path(source.name) if out is None else out
    if out is not None and out.is_dir():
        target = out / source.name
    write_new(target, source.read_bytes())
    console.say(f"Wrote {target}. Edit it, then run: llmft train {shlex.quote(str(target))}")


def write_new(target: Path, content: bytes) -> None:
    try:
        with target.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise StorageError(f"{target} already exists. Give another OUT, or remove it.") from None
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}. Give another OUT.") from None
