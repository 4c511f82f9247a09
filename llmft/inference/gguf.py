"""`llmft export-gguf`: has llama.cpp convert and quantise a merged export, and then checks the file in its server."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import httpx
from transformers import AutoTokenizer

from llmft.config.yaml_parsing import as_yaml, literal
from llmft.data.encode.tokenizer import template_texts
from llmft.distributed.topology import Topology
from llmft.errors import ExportError, LlmftError
from llmft.export.exporter import export_hf
from llmft.export.ollama import modelfile
from llmft.inference.comparison import Comparison
from llmft.inference.model_source import ModelSource
from llmft.inference.options import EvalOptions
from llmft.inference.server import Diagnosis, diagnosis
from llmft.io import console
from llmft.io.logs import json_line
from llmft.io.records import ForeignFile, Record, scratch_folder

CONVERTER = "convert_hf_to_gguf.py"
_CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
_HOW_TO_GET_IT = (
    "Get it with `git clone https://github.com/ggml-org/llama.cpp`, and give that folder as --llama-cpp. Types other "
    "than f32, f16, bf16 and q8_0, and the check of the file, also need its programs: build them there with "
    "`cmake -B build && cmake --build build`, or install conda-forge's or Homebrew's llama.cpp."
)
_SECONDS_TO_START = 600
_GENERAL_PROMPTS = ("Hello! What can you do?", "What is 17 plus 25?", "Name three rivers.", "Write a line about rain.")


@dataclass(frozen=True)
class LlamaCpp:
    folder: str | None

    def find(self, name: str) -> str | None:
        folders = [Path(self.folder, place).expanduser() for place in (".", "build/bin", "bin")] if self.folder else []
        return next((str(folder / name) for folder in folders if (folder / name).is_file()), None) or shutil.which(name)

    def require(self, name: str) -> str:
        if (path := self.find(name)) is None:
            places = f"in {self.folder} or on the PATH" if self.folder else "on the PATH"
            raise ExportError(f"llama.cpp's {name} is not {places}. {_HOW_TO_GET_IT}")
        return path


def export_gguf(options: EvalOptions, out: str, file_type: str, llama_cpp: str | None, overwrite: bool) -> None:
    """Writes `out`, and a Modelfile for Ollama beside it. `options` name the model, as they do for `llmft eval`."""
    if not out.endswith(".gguf") or "://" in out or not (folder := Path(out).expanduser().parent).is_dir():
        raise ExportError(f"OUT: '{out}' is not a .gguf file in a local folder that exists.")
    target = Path(out).expanduser()
    tools = LlamaCpp(llama_cpp)
    converter = tools.require(CONVERTER)
    file_type = file_type.lower()
    quantiser = None if file_type in _CONVERTER_TYPES else tools.require("llama-quantize")
    files = [Record.beside(str(path)) for path in (target, folder / "Modelfile")]
    try:
        for record, name in files:
            record.require_replaceable(name)
    except ForeignFile as error:
        raise ExportError(f"{error} Move it away, or export into another folder.") from None
    taken = [record.path_of(name) for record, name in files if os.path.exists(record.path_of(name))]
    if taken and not overwrite:
        raise ExportError(f"{taken[0]} is from an earlier export. Add --overwrite, or export into another folder.")
    source = ModelSource.of(options)
    if source.labels or (source.folder and not (source.folder / "config.json").is_file()):
        raise ExportError(
            f"{options.source} is a classifier or an adapter. Name a language model's run or merged export."
        )

    with scratch_folder(str(folder)) as scratch:
        merged = source.folder or Path(scratch, "merged")
        if source.checkpoint:
            console.say(f"Merging {source.checkpoint.path}")
            with redirect_stdout(StringIO()):
                export_hf(options.source, merged, best=options.best, trust_remote_code=options.trust_remote_code)
        converted = made = Path(scratch, "converted.gguf")
        console.say(f"Converting it to {file_type}")
        flags = ["--outtype", "auto" if quantiser else file_type, "--model-name", target.stem]
        _run([sys.executable, converter, merged, "--outfile", converted, *flags])
        if quantiser:
            made = Path(scratch, "quantised.gguf")
            _run([quantiser, converted, made, file_type])
        tokenizer = AutoTokenizer.from_pretrained(merged, trust_remote_code=source.trust_remote_code)
        (gguf_record, gguf_name), (record, name) = files
        gguf_record.add([gguf_name])
        made.replace(target)
        record.write(name, modelfile(target.name, tokenizer, source.prompt_format).encode())
        console.say(f"Wrote {target} ({console.format_bytes(target.stat().st_size)}) and {record.path_of(name)}")
        if any("tools" in text for text in template_texts(tokenizer)):
            console.notice("the Modelfile's template has no tools, so only llama-server takes requests that have them")
        _check(options, target, tools, Path(scratch))
    console.say(f"Serve it    llama-server --jinja --temp 0 --model {shlex.quote(str(target))}")
    console.say(f"Or          ollama create {shlex.quote(target.stem)} -f {shlex.quote(record.path_of(name))}")


def _run(command: list[str | Path]) -> None:
    program = Path(command[1] if command[0] == sys.executable else command[0]).name
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise ExportError(f"llama.cpp's {program} cannot be started: {error}.") from None
    if done.returncode:
        raise ExportError(f"llama.cpp's {program} has failed. Its last lines were:\n{_end_of(done.stdout)}")


def _end_of(output: str) -> str:
    return "\n".join(output.splitlines()[-8:])


def _check(options: EvalOptions, gguf: Path, tools: LlamaCpp, scratch: Path) -> None:
    """The file is whole by now, so a check that cannot be made is only a warning."""
    if (program := tools.find("llama-server")) is None:
        console.notice("the file is not checked against the checkpoint, since llama-server is not installed")
        return
    console.say("Checking it against the trained model, through llama-server")
    try:
        with serving(program, gguf, scratch / "server.log") as url:
            agrees, sentence = _compare_answers(options.model_copy(update={"server": url}), scratch)
        if agrees:
            console.say(sentence)
        else:
            console.warn(sentence)
    except (LlmftError, OSError) as error:
        console.warn(f"the file could not be checked: {error}")


def _compare_answers(options: EvalOptions, scratch: Path) -> Diagnosis:
    """Asks the server and the trained model a few eval rows or, if those cannot be read, a few general prompts."""
    topology = Topology.join(options.layout)

    def compare(*data_overrides: str) -> Diagnosis:
        overrides = ["eval_metrics=null", "eval_subset_num_batches=2", "eval_exact_match=false", *data_overrides]
        with redirect_stdout(StringIO()), console.remarks_to(lambda *remark: None):
            results = Comparison(options.model_copy(update={"overrides": overrides}), topology, answers_only=True).run()
        return diagnosis(next(iter(results.sets.values())).by_model)

    with suppress(LlmftError):
        return compare()
    answers = {"response": "a", "chosen": "a", "rejected": "b", "label": True}  # so that any objective reads the rows
    rows = scratch / "prompts.jsonl"
    rows.write_bytes(b"".join(json_line({"prompt": prompt, **answers}) for prompt in _GENERAL_PROMPTS))
    return compare("eval_loader=null", f"eval_loader.dataset.path={as_yaml(literal(str(rows)))}")


@contextmanager
def serving(program: str, gguf: Path, log: Path) -> Iterator[str]:
    """Runs llama-server on a free local port, and yields its address once it has loaded the file."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    command = [program, "--jinja", "--model", str(gguf), *address, "--ctx-size", "16384"]
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as process:
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ExportError(f"llama-server did not load it:\n{_end_of(log.read_text(errors='replace'))}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_ready(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
