"""The connection to Tinker. Every call goes through here, so that it is waited for, counted and explained.

Only the SDK retries. It numbers each training call, and by that number a server knows one that was sent twice.
"""

import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx

from claw.config.schema import ModelConfig
from claw.errors import ClawError, first_line
from claw.records import Ids
from claw.results.spending import Spending
from claw.services.calls import RefusedError
from claw.services.service import RESUMING

try:
    import tinker
except ImportError as error:
    raise ClawError(
        "hardware=tinker needs Tinker's SDK. Run scripts/setup tinker, or install claw-rl[tinker]."
    ) from error

KEY_VARIABLE = "TINKER_API_KEY"
CONNECT_TIMEOUT_S = 10
ARCHIVE, EXPORT_TTL_S = "adapter.tar", 3600  # the service keeps nothing for less time
NEW_ADAPTER = "It needs room for one, a model that it offers, and a model.lora_rank that it allows."
REMEDIES = {401: f"Check {KEY_VARIABLE}.", 402: "Check your balance.", 403: f"Check {KEY_VARIABLE}."}

Client = Any  # one of the SDK's, for training or for sampling
Inputs = dict[str, Sequence[float]]  # what a loss reads beside the ids, with a number for each id but the first


class TinkerService:
    """One session."""

    def __init__(self, url: str | None, spending: Spending) -> None:
        if not os.environ.get(KEY_VARIABLE):
            raise ClawError(f"hardware=tinker needs your key. Set {KEY_VARIABLE}.")
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        self._spending = spending
        if url:
            _refuse_unreachable(url)
        with _explained("open a session", f"Check {KEY_VARIABLE} and hardware.url."):
            self._service = tinker.ServiceClient(base_url=url)

    def new_learner(self, model: ModelConfig, seed: int) -> Client:
        """The output head gets no adapter, as in claw's own trainer, so an exported one loads anywhere."""
        with _explained(f"make an adapter for {model.path}", NEW_ADAPTER):
            return _ready(
                self._service.create_lora_training_client(model.path, model.lora_rank, seed, train_unembed=False)
            )

    def restored_learner(self, path: str) -> Client:
        with _explained(
            f"load {path}", "Try again. If it is not found, it may have expired: choose another checkpoint."
        ):
            return _ready(self._service.create_training_client_from_state_with_optimizer(path))

    def base_sampler(self, name: str) -> Client:
        with _explained(f"sample from {name}", "Name a model that it offers."):
            return _ready(self._service.create_sampling_client(base_model=name))

    def sampler_of(self, learner: Client) -> Client:
        """A copy of its present weights, which the service does not keep after the session."""
        with _explained("publish the weights"):
            return _ready(learner.save_weights_and_get_sampling_client())

    def sample(self, sampler: Client, prompt: Ids, **settings: Any) -> tuple[list[int], list[float]]:
        """The ids of one reply, and their log-probs."""
        with _explained("sample", refusable=True):
            future = sampler.sample(_model_input(prompt), 1, tinker.SamplingParams(**settings))
            (reply,) = future.result().sequences
        self._spending.add(read=len(prompt), sampled=len(reply.tokens))
        return list(reply.tokens), list(reply.logprobs)

    def read(self, sampler: Client, sequences: Sequence[Ids]) -> list[list[float]]:
        """The log-prob of each id but the first."""
        with _explained("compute log-probs"):
            scores = _collect(sampler.compute_logprobs(_model_input(ids)) for ids in sequences)
        self._spending.add(read=sum(map(len, sequences)))
        return [some[len(some) + 1 - len(ids) :] for some, ids in zip(scores, sequences, strict=True)]

    def forward(self, learner: Client, sequences: Sequence[Ids]) -> list[list[float]]:
        """The same by the learner."""
        inputs: list[Inputs] = [{"weights": [1.0] * (len(ids) - 1)} for ids in sequences]
        return self._pass(lambda data: learner.forward(data, "cross_entropy"), sequences, inputs)

    def backward(
        self, learner: Client, sequences: Sequence[Ids], loss: str, inputs: Sequence[Inputs]
    ) -> list[list[float]]:
        """Accumulates the gradient too."""
        return self._pass(lambda data: learner.forward_backward(data, loss), sequences, inputs)

    def step(self, learner: Client, **adam: float) -> dict[str, float]:
        """Returns whatever the service measured."""
        with _explained("update the weights"):
            return learner.optim_step(tinker.AdamParams(**adam)).result().metrics or {}

    def save(self, learner: Client) -> str:
        """With the optimiser's state. Returns its path."""
        with _explained("save a checkpoint"):
            return learner.save_state(_new_name()).result().path

    def delete(self, path: str) -> None:
        with _explained(f"delete {path}", "Delete it yourself, since storage may cost money."):
            self._rest_client().delete_checkpoint_from_tinker_path(path).result()

    def download_urls(self, learner: Client) -> dict[str, str]:
        """Of the adapter's files, by name. Older SDKs lack the newest's calls for that, and give an `ARCHIVE`."""
        with _explained("export the adapter", "Try again."):
            rest = self._rest_client()
            if hasattr(learner, "save_weights_external"):
                path = learner.save_weights_external(_new_name(), EXPORT_TTL_S).result().path
                return rest.get_external_weights_urls(path).result().urls
            path = learner.save_weights_for_sampler(_new_name(), EXPORT_TTL_S).result().path
            run, _, checkpoint = path.removeprefix("tinker://").partition("/")
            return {ARCHIVE: rest.get_checkpoint_archive_url(run, checkpoint).result().url}

    def _pass(
        self, submit: Callable[[list[Any]], Any], sequences: Sequence[Ids], inputs: Sequence[Inputs]
    ) -> list[list[float]]:
        if not sequences:
            return []
        with _explained("run the learner"):
            outputs = submit(list(map(_datum, sequences, inputs))).result().loss_fn_outputs
        self._spending.add(trained=sum(len(ids) - 1 for ids in sequences))
        return [list(output["logprobs"].data) for output in outputs]

    def _rest_client(self) -> Any:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older SDKs have no other way
            return self._service.create_rest_client()


def _new_name() -> str:
    """Not the step, which may be saved again."""
    return f"claw-{uuid.uuid4().hex[:12]}"


def _model_input(ids: Ids) -> Any:
    return tinker.ModelInput.from_ints(list(ids))


def _datum(ids: Ids, inputs: Inputs) -> Any:
    tensors = {name: tinker.TensorData(data=list(values), dtype="float32") for name, values in inputs.items()}
    tensors["target_tokens"] = tinker.TensorData(data=list(ids[1:]), dtype="int64")
    return tinker.Datum(model_input=_model_input(ids[:-1]), loss_fn_inputs=tensors)


def _ready(client: Any) -> Client:
    """Newer SDKs return a future of the client."""
    return client.result() if hasattr(client, "result") else client


def _collect(futures: Iterable[Any]) -> list[Any]:
    """All are sent before the first is waited for."""
    return [future.result() for future in list(futures)]


def _refuse_unreachable(url: str) -> None:
    """The SDK would try for five minutes, in silence."""
    try:
        httpx.get(url, timeout=CONNECT_TIMEOUT_S)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ClawError(f"No server answers at {url} ({first_line(error)}). Check hardware.url.") from error


@contextmanager
def _explained(action: str, remedy: str = RESUMING, refusable: bool = False) -> Iterator[None]:
    """A `refusable` call may be wrong by itself, and a chat then goes on."""
    try:
        yield
    except (tinker.TinkerError, ValueError, httpx.HTTPError) as error:  # a failed future raises ValueError
        cause = error.__cause__ if isinstance(error.__cause__, tinker.TinkerError) else error
        said = first_line(cause).replace(os.environ[KEY_VARIABLE], "[the key]")[:300]
        status, category = getattr(cause, "status_code", 0), getattr(cause, "category", None)
        if refusable and (status in (400, 422) or category == tinker.types.RequestErrorCategory.User):
            raise RefusedError(
                f"Tinker refused to {action} ({said}). Check the request, and model.context_tokens."
            ) from None
        raise ClawError(f"Tinker could not {action} ({said}). {REMEDIES.get(status, remedy)}") from None
