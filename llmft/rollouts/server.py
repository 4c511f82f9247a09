"""Samples from a vLLM server, with an adapter that it loads from a folder on a disk that both machines see."""

import asyncio
import os
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from llmft.engine.sampling import Generation, Request
from llmft.errors import TaskFailure
from llmft.io import console
from llmft.rollouts.concurrency import on_the_loop

HOW_TO_START = (
    "Start it with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-lora --max-lora-rank RANK "
    "--logprobs-mode processed_logprobs"
)
_SECONDS_BETWEEN_TRIES = 1.0
_MOST_CONNECTIONS = 256
_IS_BUSY_OR_STARTING = (429, 502, 503, 504)
# The server takes whatever a request leaves out from the model's generation config.
_NEUTRAL_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0}

T = TypeVar("T")


class InferenceServer:
    """A client of the server. Its methods block, may be called from any thread, and raise `TaskFailure`."""

    def __init__(self, url: str, patience: float) -> None:
        """`patience` is how many seconds a server that is down, or a single answer, is waited for."""
        self.name = console.without_credentials(url)
        self.is_down = False
        self._patience = patience
        self._is_closed = False
        self._loading = asyncio.Lock()
        self._loads: dict[str, int] = {}
        """How often each adapter has been loaded."""
        key = os.environ.get("VLLM_API_KEY")
        if key:
            console.keep_secret({key: "VLLM_API_KEY"})
        self._client = httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(patience, connect=min(patience, 10), pool=None),
            limits=httpx.Limits(max_connections=_MOST_CONNECTIONS),
        )

    def adapters(self) -> list[str]:
        """Waits for the server, and returns the names of its models and adapters."""
        response = _result(self._send("GET", "/v1/models"))
        try:
            return [model["id"] for model in response.raise_for_status().json()["data"]]
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError):
            raise self._refusal("to list its models", response) from None

    def sample(self, adapter: str, folder: str, requests: Sequence[Request]) -> list[list[Generation]]:
        """Samples with the adapter in `folder`, which the server knows as `adapter` from then on."""

        async def sample_all() -> list[list[Generation]]:
            await self._load(adapter, folder, unless_above=0)
            return await asyncio.gather(*(self._complete(adapter, folder, request) for request in requests))

        return _result(sample_all())

    def unload(self, adapter: str) -> None:
        """Asks the server to forget an adapter. One that stays loaded does no harm, so a failure is not retried."""
        self._loads.pop(adapter, None)
        with suppress(httpx.HTTPError, TimeoutError):
            request = self._client.post("/v1/unload_lora_adapter", json={"lora_name": adapter}, timeout=5)
            on_the_loop(request).result(6)

    def close(self) -> None:
        self._is_closed = True
        for adapter in [] if self.is_down else list(self._loads):
            self.unload(adapter)

    async def _load(self, adapter: str, folder: str, unless_above: int) -> None:
        """Loads the adapter, unless that has been done more than `unless_above` times.

        A request passes the count from before it found the adapter missing, so of many such, only the first loads it.
        """
        async with self._loading:
            if self._loads.get(adapter, 0) > unless_above:
                return
            response = await self._send("POST", "/v1/load_lora_adapter", {"lora_name": adapter, "lora_path": folder})
            if response.is_error and "already been loaded" not in response.text:  # its first answer may have been lost
                raise self._refusal(f"to load the adapter from {folder}, which it must see under that path", response)
            self._loads[adapter] = unless_above + 1

    async def _complete(self, adapter: str, folder: str, request: Request) -> list[Generation]:
        decoding = request.decoding
        body = _NEUTRAL_SAMPLING | {
            "model": adapter,
            "prompt": request.prompt,
            "n": len(request.seeds),
            "seed": request.seeds[0],
            "max_tokens": decoding.room_after(len(request.prompt)),
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "stop_token_ids": list(decoding.stop_token_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }
        loads = self._loads.get(adapter, 0)
        response = await self._send("POST", "/v1/completions", body)
        if response.status_code == httpx.codes.NOT_FOUND:  # a server that has restarted has lost its adapters
            await self._load(adapter, folder, unless_above=loads)
            response = await self._send("POST", "/v1/completions", body)
        try:
            generations = [_generation(choice, request) for choice in response.raise_for_status().json()["choices"]]
            if len(generations) == len(request.seeds):
                return generations
        except httpx.HTTPStatusError:
            raise self._refusal("to sample", response) from None
        except (ValueError, LookupError, TypeError):
            pass
        raise TaskFailure(
            f"objective.server: {self.name} did not return each sample's token ids and their log-probabilities. It "
            "must be a vLLM that knows `return_token_ids`."
        )

    async def _send(self, method: str, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        """Repeats the request for as long as the server is down, up to `patience`."""
        deadline = time.monotonic() + self._patience
        while not self._is_closed:
            try:
                response = await self._client.request(method, path, json=body)
                # vLLM answers 500 while its engine dies, but also when an adapter is wrong, which no retry mends.
                has_crashed = response.is_server_error and path == "/v1/completions"
                if not (has_crashed or response.status_code in _IS_BUSY_OR_STARTING):
                    self.is_down = False
                    return response
                problem = f"status {response.status_code}"
            except httpx.TransportError as error:
                problem = type(error).__name__
            if time.monotonic() >= deadline:
                raise TaskFailure(
                    f"objective.server: {self.name} has not answered for {self._patience:g} seconds ({problem}), "
                    f"which is dist_timeout. {HOW_TO_START}."
                )
            if not self.is_down:
                self.is_down = True
                console.notice(f"{self.name} does not answer ({problem}); waiting up to {self._patience:g} seconds")
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        raise TaskFailure("the run has ended")

    def _refusal(self, what: str, response: httpx.Response) -> TaskFailure:
        fix = "Set VLLM_API_KEY." if response.status_code == httpx.codes.UNAUTHORIZED else f"{HOW_TO_START}."
        answer = console.without_secrets(response.text)[:300]
        return TaskFailure(f"objective.server: {self.name} refused {what} ({response.status_code}: {answer}). {fix}")


def _result(coroutine: Coroutine[Any, Any, T]) -> T:
    return on_the_loop(coroutine).result()


def _generation(choice: dict[str, Any], request: Request) -> Generation:
    ids = list(map(int, choice["token_ids"]))
    log_probs = list(map(float, choice["logprobs"]["token_logprobs"]))
    if not 0 < len(ids) == len(log_probs) <= request.decoding.room_after(len(request.prompt)):
        raise ValueError
    has_stopped = choice["finish_reason"] == "stop" or ids[-1] in request.decoding.stop_token_ids
    return Generation(ids, log_probs, "stop" if has_stopped else "length")
