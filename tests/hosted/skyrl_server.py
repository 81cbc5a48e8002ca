"""Starts SkyRL's server on loopback. It runs in the environment that scripts/tinker-env makes."""

import runpy
import sys
import typing

import typing_extensions

typing.TypedDict = typing_extensions.TypedDict  # pydantic refuses Python 3.11's

if sys.argv[1] == "engine":
    from skyrl.tx.utils import models

    del sys.argv[1]
    models.round_up_seq_len = lambda length: 32 if length <= 32 else length + -length % 128  # each shape is compiled
    runpy.run_module("skyrl.tinker.engine", run_name="__main__")
else:
    import uvicorn
    from skyrl.tinker import api, config

    model, folder, port = sys.argv[1:]
    api.app.state.engine_config = config.EngineConfig(
        base_model=model,
        database_url=f"sqlite:///{folder}/tinker.db",
        checkpoints_base=f"{folder}/checkpoints",
        # Fixed batch sizes, for the same reason.
        backend_config={"max_lora_adapters": 8, "max_lora_rank": 4}
        | {"train_micro_batch_size": 1, "sample_max_num_sequences": 8},
    )
    api._build_uv_run_cmd_engine = lambda _, own: [sys.executable, __file__, "engine", *config.config_to_argv(own)]
    uvicorn.run(api.app, host="127.0.0.1", port=int(port), log_level="warning")
