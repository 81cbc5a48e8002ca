"""Using what was trained: `claw serve`, `claw eval url=` and `claw export`."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import torch
import transformers
import yaml
from flask import Flask, request
from safetensors.torch import load_file, save_file

import tiny
from claw.commands import serve as server_command
from claw.commands.build import build
from claw.commands.export import _save_model
from claw.commands.modelfile import modelfile
from claw.config.commands import ModelServerConfig
from claw.config.compose import compose
from claw.config.schema import ModelConfig, SamplingConfig
from claw.endpoint.run_prompt import RunPrompt
from claw.engines.policy import Call
from claw.engines.remote_policy import RemotePolicy
from claw.errors import ClawError
from claw.model.loading.files import load_model
from claw.model.loading.load import load_template
from claw.pictures import Picture
from claw.records import Failure, user_message
from claw.results.files import read_rows
from claw.results.folder import RunFolder
from claw.results.trained import names_trained_on
from families import FAMILIES, make_family
from seeing import png

WORDS = "up", "down", "left", "right", "box", "target"
SYSTEM = 'Say {{ .Prompt }} """ now'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with a system prompt, a template and a prefill, whose replies are words that depend on all three."""
    folder = tmp_path_factory.mktemp("served")
    path = tiny.make_model(folder / "model", initializer_range=0.4, rope_parameters={"rope_theta": 20.0})
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    words = tiny.make_tokenizer().encode("".join(f" {word}" for word in WORDS))
    with torch.no_grad():
        model.lm_head.weight[[id_ for id_ in range(model.config.vocab_size) if id_ not in words]] = 0
        model.lm_head.weight[words[:3]] = -model.lm_head.weight[words[3:]]  # so one of them is always above 0
    model.save_pretrained(path)
    Path(path, "tokenizer.model").write_bytes(b"pieces")
    rows = "".join(f"{one} {other} {last},{one}\n" for one in WORDS for other in WORDS for last in WORDS[:3])
    (folder / "words.csv").write_text(f"question,answer\n{rows}")
    config = compose(
        [
            *("hardware=cpu", "hardware.threads=1", "wandb.mode=disabled", f"run_dir={folder / 'run'}", "method=sft"),
            *(f"model.path={path}", "env=qa", f"env.tasks={folder / 'words.csv'}", "env.prompt=Push {question} onto"),
            *(f"env.system_prompt='{SYSTEM}'", "env.prefill='I move '", "sampling.max_tokens=4", "eval.episodes=20"),
            *("steps=2", "train.tasks_per_step=8", "train.lr=0.003"),
        ]
    )
    with build(config) as loop:
        loop.run(stop_requested=lambda: False)
    return RunFolder(folder / "run")


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda folder, **settings: stack.enter_context(
            server_command.serving(folder, ModelServerConfig(port=0, **settings), [], on_failure=print)
        )


def evaluated(folder, step):
    return [row["turns"][0] for row in folder.episodes() if (row["kind"], row["step"]) == ("eval", step)]


def ask(url, *messages, **more):
    answer = httpx.post(f"{url}/v1/chat/completions", json={"messages": messages, **more}, timeout=60)
    return answer.raise_for_status().json()["choices"][0]["message"]["content"]


def files_in(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_a_bare_question_gets_the_reply_that_was_scored(run, serve):
    before, url, turns = files_in(run.path), serve(run.path), evaluated(run, 2)
    questions = [turn["messages"][-1]["content"].removeprefix("Push ").removesuffix(" onto") for turn in turns]
    replies = [ask(url, user_message(question)) for question in questions]
    assert replies == [turn["reply"] for turn in turns]
    assert len(set(replies)) > 3
    assert [ask(url, *turn["messages"]) for turn in turns] == replies
    own = {"role": "system", "content": "hello"}
    assert [ask(url, own, user_message(question)) for question in questions] != replies
    base = [ask(url, user_message(question), model="base") for question in questions]
    assert base == [turn["reply"] for turn in evaluated(run, 0)] != replies
    assert httpx.get(f"{url}/health").status_code == 200
    assert files_in(run.path) == before


@pytest.mark.slow
def test_a_game_is_served_with_its_choices_and_without_its_code(train, serve):
    folder = RunFolder(train("steps=0", "eval.episodes=12"))
    folder.write_config(folder.config() | {"reward": {"_target_": "not_installed.Judge"}})
    url, turns = serve(folder.path), evaluated(folder, 0)
    assert [ask(url, turn["messages"][-1]) for turn in turns] == [turn["reply"] for turn in turns]
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        ask(url, turns[0]["messages"][-1], logprobs=True)


@pytest.mark.slow
def test_a_server_is_scored_beside_its_checkpoint(run, serve, claw, said, monkeypatch, tmp_path):
    monkeypatch.setenv("CLAW_API_KEY", key := "sk-0123456789")
    url = serve(run.path)
    with pytest.raises(SystemExit, match=r"401.*CLAW_EVAL_API_KEY"):
        claw("eval", str(run.path), f"url={url}", "to=refused")
    monkeypatch.setenv("CLAW_EVAL_API_KEY", key)
    claw("eval", str(run.path), f"url={url}", "checkpoint=final", "to=both")
    assert "The replies are the same in 20 of 20 episodes" in said()
    assert yaml.safe_load((tmp_path / "both/2/settings.yaml").read_text())["url"] == url
    assert not [file for file in tmp_path.rglob("*.*") if key.encode() in file.read_bytes()]


@pytest.fixture
def hosted(serving, model_path):
    """A policy on a server that answers with `answer(body)`."""
    with ExitStack() as stack:

        def connect(answer, models=("only",), **more):
            app = Flask(__name__)
            app.get("/v1/models", endpoint="models")(lambda: {"data": [{"id": name} for name in models]})
            app.post("/v1/chat/completions")(lambda: answer(request.json))
            policy = RemotePolicy(serving(app), None, load_template(ModelConfig(model_path)), 512, **more)
            stack.callback(policy.close)
            return policy

        yield connect


def saying(content, **more):
    return {"choices": [{"message": {"content": content, **more}, "finish_reason": "stop"}]}


def test_a_servers_words_are_read_as_a_prefill_and_a_choice(hosted):
    policy = hosted(lambda body: saying(body["messages"][0]["content"]))
    texts = " up", "up", "I move up.", " up left and on", " upwards", "No."
    calls = [Call([user_message(text)], 0, "I move ", ("up", "up left")) for text in texts]
    replies = [turn.reply.removeprefix("I move ") for turn in policy.reply(calls, SamplingConfig())]
    assert replies == ["up", "up", "up", "up left", "upwards", "No."]
    told = hosted(lambda body: saying(body["messages"][0]["content"].splitlines()[-1]), show_choices=True)
    assert told.reply(calls[:1], SamplingConfig())[0].reply == "I move up left"


def test_a_server_gets_calls_and_pictures_in_openais_shape(hosted):
    bodies, function = [], {"name": "add", "arguments": '{"a": 1}'}
    policy = hosted(lambda body: bodies.append(body) or saying(None, tool_calls=[{"id": "x", "function": function}]))
    picture, tools = Picture(png(0)), [{"type": "function", "function": {"name": "add"}}]
    messages = [{"role": "user", "content": f"See {picture}", "pictures": [picture]}]
    (turn,) = policy.reply([Call(messages, 0, tools=tools, temperature=0.0)], SamplingConfig())
    assert turn.message["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    messages += [{"role": "assistant", "content": turn.reply}, {"role": "tool", "content": "2"}]
    policy.reply([Call(messages, 0, tools=tools)], SamplingConfig())
    assert [body["temperature"] for body in bodies] == [0, 1]
    asked, called, result = bodies[1]["messages"]
    assert asked["content"][1]["image_url"]["url"].startswith("data:image/png;base64,")
    assert (called["tool_calls"][0]["function"], called["tool_calls"][0]["id"]) == (function, result["tool_call_id"])


def test_a_servers_refusals(hosted):
    def answer(body):
        if "max_tokens" in body:
            return "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", 400
        if "temperature" in body:
            return "Unsupported value: 'temperature' does not support 0 with this model.", 400
        return ("Too long.", 400) if body["messages"][0]["content"] == "long" else saying("Fine.")

    short, long = (Call([user_message(text)], 0) for text in ("short", "long"))
    turn, failure = hosted(answer).reply([short, long], SamplingConfig(0))
    assert (turn.reply, isinstance(failure, Failure)) == ("Fine.", True)
    with pytest.raises(ClawError, match="refuses every request"):
        hosted(answer).reply([long], SamplingConfig(0))
    with pytest.raises(ClawError, match="Choose with model=NAME"):
        hosted(answer, models=("one", "other"))


def test_an_export_says_what_it_is_and_how_to_ask_it(run, claw, tmp_path):
    claw("export", str(run.path), "to=out")
    card, success = (tmp_path / "out/README.md").read_text(), run.metrics()[-1]["eval/success"]
    for fact in ("`model`", "`sft`", f"| {success:.3f} |", SYSTEM, "Push {question} onto", "I move"):
        assert fact in card
    assert str(run.path.parent) not in card
    assert (tmp_path / "out/tokenizer.model").read_bytes() == b"pieces"
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 20
    assert transformers.AutoConfig.from_pretrained("out").rope_parameters["rope_theta"] == 20
    assert names_trained_on("out") == names_trained_on(run.path) != set()


@pytest.mark.slow
def test_a_copied_adapter_is_not_scored_on_what_it_was_trained_on(run, claw, tmp_path):
    shutil.copytree(run.adapter, tmp_path / "copy")
    settings = "hardware=cpu", "env=qa", f"env.tasks={run.path.parent / 'words.csv'}", "sampling.max_tokens=1"
    claw("eval", "model.path=copy", *settings, "to=scored")
    scored = {row["turns"][0]["messages"][-1]["content"] for row in read_rows(tmp_path / "scored/episodes.jsonl")}
    trained = {row["turns"][0]["messages"][-1]["content"] for row in run.episodes() if row["kind"] == "train"}
    assert not {f"Push {question} onto" for question in scored} & trained
    assert len(scored) == 108 - len(trained) == 92


@pytest.mark.parametrize("has_weights", [True, False])
def test_mtp_weights_and_their_setting_stay_together(tmp_path, has_weights):
    base = make_family(tmp_path / "base", "qwen3_5", mtp_num_hidden_layers=1)
    own, mtp = load_file(f"{base}/model.safetensors"), {"mtp.fc.weight": torch.ones(32, 64)} if has_weights else {}
    save_file(own | mtp, f"{base}/model.safetensors", {"format": "pt"})
    _save_model(load_model(base, torch.float32), base, tmp_path / "out")
    assert {name for name in load_file(tmp_path / "out/model.safetensors") if "mtp" in name} == mtp.keys()
    assert json.loads((tmp_path / "out/config.json").read_text())["mtp_num_hidden_layers"] == len(mtp)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_keeps_its_rope_and_gets_a_modelfile(tmp_path, name):
    base = make_family(tmp_path / "base", name)
    _save_model(load_model(base, torch.float32), base, tmp_path / "out")
    own, saved = (transformers.AutoConfig.from_pretrained(one).get_text_config() for one in (base, tmp_path / "out"))
    assert saved.rope_parameters == own.rope_parameters
    template = load_template(ModelConfig(base))
    opening = template.render([{"role": "system", "content": "Hi."}, user_message("@@")]).partition("@@")[0]
    written = modelfile(template, RunPrompt("Hi."), compose(["hardware=cpu"]), 512, adds_bos=False)
    assert json.dumps(opening, ensure_ascii=False) in written


@pytest.fixture
def ollama(tmp_path):
    """Gives its URL, and a function that runs its commands."""
    script = Path(__file__).parents[2] / "scripts/dev/ollama-env"
    program = subprocess.run([script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen([program, "serve"], env=variables) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    httpx.get(url, timeout=60)
                    break
                time.sleep(0.1)
            yield url, lambda *words: subprocess.run([program, *words], env=variables, check=True)
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="Ollama is installed with micromamba")
def test_ollama_gives_the_replies_that_were_scored(run, claw, ollama, tmp_path):
    url, command = ollama
    claw("export", str(run.path), "to=out")
    with (tmp_path / "out/Modelfile").open("a") as file:
        file.write("PARAMETER num_thread 1\n")  # on a busy machine its threads wait for each other
    command("create", "mine", "-f", "out/Modelfile")
    claw("eval", str(run.path), f"url={url}", "to=scored")
    turns = evaluated(run, 2)
    served = [row["turns"][0]["reply"] for row in read_rows(tmp_path / "scored/episodes.jsonl")]
    assert sum(reply == turn["reply"] for reply, turn in zip(served, turns, strict=True)) >= 19  # it computes in fp16

    template = load_template(ModelConfig("out"))
    talk = [user_message("up"), {"role": "assistant", "content": "down"}, user_message("left")]
    body = {"model": "mine", "messages": talk, "stream": False, "_debug_render_only": True}
    shown = httpx.post(f"{url}/api/chat", json=body, timeout=60).json()["_debug_info"]["rendered_template"]
    assert shown == template.render([{"role": "system", "content": SYSTEM}, *talk]) + "I move"
