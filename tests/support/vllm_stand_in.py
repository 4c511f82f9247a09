"""A loopback server with vLLM's routes for completions and LoRA adapters, which samples with transformers and PEFT.

As in vLLM, a sampling setting that a request leaves out comes from the model's generation config, and an adapter that
is not loaded is a 404.
"""

import threading
import time
from contextlib import contextmanager

import torch
from peft import PeftModel

from tests.support.loopback import serving_json
from tests.support.reference import plain_model


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        self.adapters = {}
        self.events = []
        """Each load, unload and completion, as (kind, adapter, time)."""
        self.ignores_adapters = False
        self.has_raw_log_probs = False
        self.before_completion = lambda: None
        """A test may let this raise `ConnectionError`, and the server then hangs up."""
        self.script = lambda prompt, seed: None
        self._lock = threading.Lock()

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"object": "list", "data": [{"id": name} for name in ("base", *self.adapters)]}
        if path == "/v1/completions":
            self.before_completion()
        name = body.get("lora_name", body.get("model"))
        with self._lock:
            self.events.append((path.removeprefix("/v1/").partition("_")[0], name, time.time()))
            if path == "/v1/load_lora_adapter":
                if name in self.adapters:
                    return 400, {"error": {"message": f"The lora adapter '{name}' has already been loaded."}}
                base = plain_model(self.folder)
                self.adapters[name] = (
                    base if self.ignores_adapters else PeftModel.from_pretrained(base, body["lora_path"])
                )
                return 200, "Success"
            if name not in self.adapters:
                return 404, {"error": {"message": f"The model `{name}` does not exist."}}
            if path == "/v1/unload_lora_adapter":
                del self.adapters[name]
                return 200, "Success"
            return 200, {"choices": [self._complete(self.adapters[name], body, index) for index in range(body["n"])]}

    @torch.no_grad()
    def _complete(self, model, body, index):
        generator = torch.Generator().manual_seed(body["seed"] + index)
        scripted = self.script(body["prompt"], body["seed"] + index)
        ids, log_probs = [], []
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in body["stop_token_ids"]):
            raw = model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logits = raw / body["temperature"]
            if top_k := body.get("top_k", 5):
                logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
            ids.append(scripted[len(ids)] if scripted else int(logits.softmax(-1).multinomial(1, generator=generator)))
            log_probs.append((raw if self.has_raw_log_probs else logits).log_softmax(-1)[ids[-1]].item())
        return {
            "index": index,
            "finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length",
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": log_probs} if body.get("logprobs") is not None else None,
        }


@contextmanager
def serving(folder):
    stand_in = StandIn(folder)
    with serving_json(lambda path, body: stand_in.answer(path, body)) as stand_in.url:
        yield stand_in
