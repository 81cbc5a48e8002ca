"""Hydra's side: where conf/ is, which schemas it knows, and from its result to a checked Config."""

import operator
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.conf import HydraConf, RunDir, SweepDir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from claw.config import chat, programs, schema
from claw.config.checks import quote_template, typed
from claw.config.gpus import has_fast_bf16, has_gpu
from claw.errors import ClawError

PACKAGE = Path(__file__).parents[1]
ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent  # a wheel carries conf/ inside the package
CONF, EXPERIMENTS = ROOT / "conf", ROOT / "experiments"

TYPES = "hydra/types"  # --help leaves out the groups under hydra/
ENGINES = {"transformers": schema.EmbeddedConfig, "vllm": schema.VllmConfig}
SOURCES = {"chat": chat.ChatConfig, "scripted_user": chat.ScriptedUserConfig, "agent": programs.ProgramsConfig}
PLAYING = {field.name for field in fields(schema.EnvConfig)} - {"options"}


def register() -> None:
    _register_once()
    hardware, model = ("gpu", "qwen3_1_7b") if has_gpu() else ("cpu", "smollm2_135m")
    ConfigStore.instance().store("detected", {"defaults": [{"hardware": hardware}]})
    ConfigStore.instance().store("usual", {"defaults": [model]}, group="model")


@cache
def _register_once() -> None:
    OmegaConf.register_new_resolver("if_gpu", lambda yes, no: yes if has_gpu() else no, replace=True)
    OmegaConf.register_new_resolver("if_bf16", lambda yes, no: yes if has_fast_bf16() else no, replace=True)
    OmegaConf.register_new_resolver("above", operator.gt, replace=True)
    store = ConfigStore.instance()
    store.store("config", _hydra_settings(), group="hydra")
    store.store("schema", schema.Config)
    sections = {"method": schema.MethodConfig, "hardware": schema.HardwareConfig, "model": schema.ModelConfig}
    for group, node in sections.items():
        store.store(group, node, group=TYPES, package=group)
    for name, engine in ENGINES.items():
        store.store(name, engine, group=TYPES, package="engine")
    for name, source in SOURCES.items():  # as plain values, since one builds on another. `from_plain` types them
        store.store(name, _defaults(source), group=TYPES, package="env")
    playing = {name: value for name, value in _defaults(schema.EnvConfig).items() if name in PLAYING}
    store.store("env", playing, group=TYPES, package="env")
    for name, path in experiments().items():
        overlay = OmegaConf.merge(OmegaConf.load(path), {"experiment": {"name": name}})
        store.store(name, overlay, group="experiment", package="_global_")


def experiments() -> dict[str, Path]:
    """NAME/config.yaml is `NAME`, and another setting beside it, such as NAME/gpu.yaml, is `NAME_gpu`."""
    return {f"{path.parent.name}_{path.stem}".removesuffix("_config"): path for path in EXPERIMENTS.glob("*/*.yaml")}


def _defaults(kind: Any) -> Any:
    return OmegaConf.to_container(OmegaConf.structured(kind), enum_to_str=True)


def _hydra_settings() -> HydraConf:
    """claw keeps its own folders and logs. Set here, not in conf/, this also holds for a run's own config.yaml."""
    settings = HydraConf(
        run=RunDir("."),
        sweep=SweepDir("${run_dir}", "."),
        output_subdir=None,
        callbacks={"sweep": {"_target_": "claw.commands.sweeps.sweep.Opening"}},
    )
    choices = {group: option for entry in settings.defaults for group, option in entry.items() if group != "output"}
    choices |= {"hydra_logging": "none", "job_logging": "none"}
    settings.defaults = [{group: option} for group, option in choices.items()]
    return settings


def compose(overrides: Sequence[str] = ()) -> schema.Config:
    """The config that these command-line arguments give."""
    return checked(compose_raw(overrides))


def compose_raw(overrides: Sequence[str] = ()) -> DictConfig:
    register()
    hosts = GlobalHydra.instance().hydra  # the calling program may use Hydra too
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose("config", list(map(quote_template, overrides)))
    finally:
        GlobalHydra.instance().hydra = hosts


def checked(composed: DictConfig) -> schema.Config:
    """Also takes a run's own config.yaml, which has lost its types."""
    return from_plain(
        cast(Any, OmegaConf.to_container(composed, resolve=True, enum_to_str=True, throw_on_missing=True))
    )


def from_plain(values: dict[str, Any]) -> schema.Config:
    env, engine = values["env"], values["engine"]
    config = typed(schema.Config, values | {"env": {}, "engine": {"_target_": "", "name": ""}})
    config.engine = typed(ENGINES.get(engine["name"], schema.EngineConfig), engine, "engine")
    if source := SOURCES.get(env["name"]):
        config.env = typed(source, env, "env")
    else:
        config.env = typed(schema.EnvConfig, {key: value for key, value in env.items() if key in PLAYING}, "env")
        own = {key: value for key, value in env.items() if key not in PLAYING}
        shadowed = own.pop("options") if isinstance(own.get("options"), dict) else {}  # named like a key of claw's
        config.env.options = own | shadowed
    if config.eval.episodes is None and not (env.get("test_tasks") or env.get("test_split")):
        config.eval.episodes = schema.USUAL_EVAL_EPISODES
    method = config.method
    if not (method.rl_weight or method.opd_weight):
        raise ClawError("method.rl_weight and method.opd_weight are both 0, so nothing would be learned.")
    if config.sampling.temperature == 0 and (method.rl_weight or config.train.episodes_per_task > 1):
        raise ClawError(
            "Greedy replies are all alike, so none can be preferred. "
            "Set sampling.temperature above 0, or use method=opd train.episodes_per_task=1."
        )
    return config


def to_plain(config: schema.Config) -> dict[str, Any]:
    """The inverse of `from_plain`."""
    values = cast(Any, OmegaConf.to_container(OmegaConf.structured(config), enum_to_str=True))
    for key, value in values["env"].pop("options", {}).items():
        (values["env"].setdefault("options", {}) if key in {*PLAYING, "options"} else values["env"])[key] = value
    return values
