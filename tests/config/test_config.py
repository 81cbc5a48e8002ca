import runpy
from pathlib import Path

import pytest

from claw.config import compose as composing
from claw.config.checks import flatten, parse_arguments
from claw.config.compose import CONF, EXPERIMENTS, compose, experiments, from_plain, to_plain
from claw.config.gpus import Card
from claw.config.trust import untrusted_keys

OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml"))
OPTIONS += sorted(f"experiment={name}" for name in experiments())
REQUIRED = {"env=custom": ["env._target_=a.B"], "env=qa": ["env.tasks=a.csv"], "env=rllm": ["env.env_class=a.B"]}
REQUIRED |= {"env=gym": ["env.id=Taxi-v4"], "engine=tinker": ["hardware=tinker"]}
REQUIRED |= {"reward=function": ["reward.function=a.b"], "env=none": ["method=sft"]}
REQUIRED |= {"method=sft": ["env=none"], "+recipe=geoquery_sft": ["experiment=geoquery_methods"]}
REQUIRED |= {"env=mix": ["+env.parts.a=sql", "+env.parts.b=b.csv"]}
OPTIONS += sorted(f"+recipe={path.stem}" for path in EXPERIMENTS.glob("*/recipes/*.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_survives_being_stored(option):
    config = compose([option, *REQUIRED.get(option, ())])
    assert from_plain(to_plain(config)) == config


@pytest.mark.parametrize(
    ("found", "expected"), [(False, ("cpu", "transformers", "SmolLM2")), (True, ("gpu", "auto", "Qwen3"))]
)
def test_hardware_left_out_is_detected_and_brings_its_defaults(monkeypatch, found, expected):
    monkeypatch.setattr(composing, "has_gpu", lambda: found)
    monkeypatch.setattr(composing, "card", lambda: Card("H100", 80 * 2**30, has_bf16=True))
    config = compose()
    assert (config.hardware.name, config.engine.name) == expected[:2]
    assert expected[2] in config.model.path
    assert compose(["hardware=cpu"]).engine.name == compose(["engine=transformers"]).engine.name == "transformers"


def test_the_reference_is_current_and_has_every_key():
    root = Path(__file__).parents[2]
    manual = (root / "docs" / "reference.md").read_text(encoding="utf-8")
    assert manual == runpy.run_path(str(root / "scripts" / "dev" / "reference.py"))["page"](), "Run write-reference."
    options = [option for option in OPTIONS if option.startswith(("engine=", "env=", "reward="))]
    configs = (compose([option, *REQUIRED.get(option, ())]) for option in options)
    keys = {key for config in configs for key, _ in flatten(to_plain(config)) if ".template_args." not in key}

    def explained(key):  # a table of names is explained as a whole
        return f"`{key}`" in manual or (
            (key.count(".") > 2 or key.startswith("env.parts.")) and explained(key.rpartition(".")[0])
        )

    assert sorted(key for key in keys if not explained(key) and not key.endswith(("._target_", ".name"))) == []


def test_an_environment_can_have_an_option_that_is_named_like_a_key_of_claws():
    config = compose(["env=custom", "env._target_=a.B", "+env.options.url=mine", "+env.size=3"])
    assert (config.env.url, config.env.options) == (None, {"url": "mine", "size": 3})
    assert from_plain(to_plain(config)) == config


def test_yes_and_no_are_words_in_every_command():
    given = parse_arguments(["a=[yes, No,nod]", "b=off", "c=Say yes,no", "d=true"])
    assert given == {"a": ["yes", "No", "nod"], "b": "off", "c": "Say yes,no", "d": True}


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        (["env=qa", "env.tasks=a.csv", "env.tools=[tools.search]"], ["tools"]),
        (["method=rl", "env=gym", "env.id=theirs:Game-v0"], ["id"]),
        (["method=rl", "env=gym", "env.id=Blackjack-v1"], []),
        (["method.loss=theirs.loss"], ["loss"]),
    ],
)
def test_keys_that_name_foreign_code_need_trust(settings, keys):
    found = untrusted_keys(to_plain(compose(["hardware=cpu", *settings])))
    assert [key.rpartition(".")[2] for key in found] == keys
