"""An OpenEnv server as the environment: a stand-in that speaks its protocol, and the real one."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from websockets.sync.server import serve

from tests.support.running import free_port, llmft, read_metrics, read_samples
from tests.support.scripted import chat_model, rl_recipe, saying

ROWS = [{"prompt": "Guess.", "secret": secret} for secret in (3, 5)]
TEXT_ACTION = {"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]}


@contextmanager
def guessing_game(most_sessions=100):
    """It hangs up on the guess 0."""
    sessions = threading.Semaphore(most_sessions)

    def play(socket):
        if not sessions.acquire(blocking=False):
            socket.send(json.dumps({"type": "error", "data": {"message": "Full", "code": "CAPACITY_REACHED"}}))
            return
        try:
            for message in map(json.loads, socket):
                data = message.get("data", {})
                if message["type"] == "close" or data.get("message") == "0":
                    return
                if message["type"] == "reset":
                    secret = data["secret"]
                is_right = "message" in data and int(data["message"]) == secret
                observation = {"hint": "Higher." if "message" in data else "From 1 to 9.", "metadata": {"x": "hidden"}}
                reply = {"observation": observation, "reward": 1 if is_right else -0.25, "done": is_right}
                socket.send(json.dumps({"type": "observation", "data": reply}))
        finally:
            sessions.release()

    def schema(connection, request):
        return connection.respond(200, json.dumps({"action": TEXT_ACTION})) if request.path == "/schema" else None

    with serve(play, "127.0.0.1", 0, process_request=schema) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def assert_plays_the_game(address):
    recipe = rl_recipe(ROWS, objective={"environment": address, "max_turns": 3}, max_duration="2ba")
    saying([("From 1 to 9", "2<|im_end|>"), ("Higher", "3<|im_end|>")], "train", recipe, ranks=2).ok()
    for won, _, lost, _ in read_samples("run"):
        assert "Guess.\n\nFrom 1 to 9.<|im_end|>" in won["prompt"]
        assert (
            won["completion"] == "2<|im_end|>\n<|im_start|>user\nHigher.<|im_end|>\n<|im_start|>assistant\n3<|im_end|>"
        )
        assert (won["reward"], lost["reward"]) == (0.75, -0.75)
    return recipe


def test_an_answer_is_the_action_and_a_lost_connection_gives_no_reward():
    chat_model("qwen2_5")
    with guessing_game(most_sessions=4) as address:
        recipe = assert_plays_the_game(address)
        llmft("eval", "run", "eval_loader.dataset.path=train.jsonl").refused("never connects", "--trust-remote-code")
        saying("0", "train", recipe, "save_folder=lost", "max_duration=1ba").ok()
        assert [read_metrics("lost")[0][key] for key in ("reward", "tool_errors")] == [None, 4]
        llmft("train", recipe, "save_folder=more", "objective.samples_per_prompt=4").refused("max_concurrent_envs=8")
    llmft("train", recipe, "save_folder=down").refused("does not answer as an OpenEnv server")


REAL_SERVER = """
import sys
import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Said(Action):
    message: str

class Number(Action):
    guess: int

class Hint(Observation):
    hint: str

class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, secret=0):
        self.secret = secret
        return Hint(hint="From 1 to 9.")

    def step(self, action, timeout_s=None):
        is_right = int(getattr(action, "message", None) or action.guess) == self.secret
        return Hint(hint="Higher.", reward=1 if is_right else -0.25, done=is_right)

class WithTools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def double(number: int) -> str:
            "Doubles a number."
            return f"That is {2 * number}."

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **others):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **others):
        return Observation()

parts = {"text": (Game, Said, Hint), "step": (Game, Number, Hint)}
parts["mcp"] = (WithTools, CallToolAction, CallToolObservation)
app = create_fastapi_app(*parts[sys.argv[1]], max_concurrent_envs=4)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
"""


@pytest.fixture(scope="module")
def openenv_python(tmp_path_factory):
    """OpenEnv has many dependencies that llmft does not need, so it gets an environment of its own."""
    folder = tmp_path_factory.mktemp("openenv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", "--no-compile", "openenv==0.10.0"], check=True)
    return folder / "bin/python"


@contextmanager
def real_server(python, kind):
    import httpx

    Path("server.py").write_text(REAL_SERVER)
    port = free_port()
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([python, "server.py", kind, str(port)], env=quiet | {"PATH": os.defpath}) as process:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as client:
                client.get(f"http://127.0.0.1:{port}/health").raise_for_status()
            yield f"ws://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.extended
def test_the_real_server(openenv_python):
    chat_model("qwen2_5")
    with real_server(openenv_python, "text") as address:
        recipe = assert_plays_the_game(address)
        llmft("train", recipe, "save_folder=more", "objective.samples_per_prompt=4").refused("max_concurrent_envs=8")

    def call(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"

    with real_server(openenv_python, "step") as address:
        script = [("From 1 to 9", call("step", guess="many")), ("error", call("step", guess=3))]
        recipe = rl_recipe(ROWS[:1], objective={"environment": f"{address}/ws"}, save_folder="step")
        saying(script, "train", recipe).ok()
        line = read_samples("step")[0][0]
        assert '"guess"' in line["prompt"] and "valid integer" in line["completion"] and line["reward"] == 1

    with real_server(openenv_python, "mcp") as address:
        script = [("Guess.", call("double", number=21)), ("That is", "42")]
        saying(script, "train", rl_recipe(ROWS[:1], objective={"environment": address}, save_folder="mcp")).ok()
        line = read_samples("mcp")[0][0]
        assert "Doubles a number." in line["prompt"] and "<tool_response>\nThat is 42.\n" in line["completion"]
