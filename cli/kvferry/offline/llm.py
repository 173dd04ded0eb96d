"""`LLM`: one worker and the gateway's text code, in this process, with no port, Redis or NIXL agent."""

from __future__ import annotations

import gc
import os
import weakref
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch

from kvferry.kept_secret import fit_to_disk
from kvferry.offline import options as reading
from kvferry.offline.batch import Batch, Flight, Reader
from kvferry.offline.errors import EngineError
from kvferry.offline.host import Host
from kvferry.offline.options import Params
from kvferry.offline.outputs import RequestOutput
from kvferry.offline.progress import progress_bar
from kvferry.offline.settings import naming_keywords, read_settings
from kvferry.plan import ServeSettings
from kvferry_decode.main import POLICY as DECODE
from kvferry_engine.loading import Policy, check_ranks, load, start_ranks
from kvferry_engine.sizing import StepLimits
from kvferry_engine.worker import Worker
from kvferry_gateway.access import Tenants
from kvferry_gateway.answers import Service
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.metrics import Metrics
from kvferry_gateway.model_text import ModelText
from kvferry_prefill.main import POLICY as PREFILL
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Announce
from kvferry_protocol.model_types import supported_model_folder
from kvferry_protocol.settings import WorkerSettings

# Nobody watches a batch's tokens arrive, so it has prefill's large steps as well as decode's many seats.
POLICY = Policy(
    "decode",
    on_cpu=StepLimits(PREFILL.on_cpu.tokens, DECODE.on_cpu.seats),
    on_gpu=StepLimits(PREFILL.on_gpu.tokens, DECODE.on_gpu.seats),
)


class _Parts(NamedTuple):
    service: Service
    limits: Announce
    salt: bytes
    flight: Flight


class LLM:
    """A model that runs in this process. `settings` are the flags of `kvferry serve`, such as `max_model_len=4096`.

    Any number of threads may call it at once, and their batches share the device.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        with naming_keywords():
            worker, parts = _assemble(fit_to_disk(read_settings({"model": model, **settings}), log.warning))
        self.max_model_len = parts.limits.max_model_len
        self._parts: _Parts | None = parts
        self._host = Host(worker, parts.service.fleet)
        weakref.finalize(self, self._host.stop)

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        """Continue one prompt or each of several, given as text or token ids. Results are in the prompts' order.

        `options` are those of `/v1/completions`, and win over `sampling_params`, which is one for all or one for each.
        """
        return self._run(reading.completion, reading.prompts_in(prompts), sampling_params, options, use_tqdm)

    def chat(
        self, messages: Any, sampling_params: Params = None, *, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        """Like `generate`, for one list of messages or several, with the options of `/v1/chat/completions`."""
        return self._run(reading.chat, reading.chats_in(messages), sampling_params, options, use_tqdm)

    def close(self) -> None:
        """End running batches, finish writing the disk cache, and free the threads and the memory."""
        self._host.close()
        parts, self._parts = self._parts, None
        if parts:
            parts.service.tokenizers.shutdown()
            parts.service.lanes.close()
            gc.collect()  # the engine's parts refer to each other, and the next model may need their memory now
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, read: Reader, inputs: list[Any], params: Params, keywords: dict[str, Any], use_tqdm: bool
    ) -> list[RequestOutput]:
        options = reading.options_for_each(params, keywords, len(inputs))
        self._host.check()
        if not (parts := self._parts):
            raise EngineError("this LLM is closed")
        batch = Batch(parts.service, parts.salt, read, inputs, options)
        with progress_bar(batch, len(inputs)) if use_tqdm and inputs else nullcontext(lambda: None) as tick:
            batch.check(parts.limits, tick)
            return self._host.call(lambda: batch.run(parts.flight), tick)


def _assemble(settings: ServeSettings) -> tuple[Worker, _Parts]:
    shared = {name: value for name, value in settings if name in WorkerSettings.model_fields}
    if settings.tensor_parallel_size > 1:
        check_ranks(WorkerSettings(**shared))
    folder = supported_model_folder(settings, settings.hf_overrides, weights=settings.load_format != "dummy")
    text = ModelText(folder, settings.chat_template, settings.tool_call_parser, settings.reasoning_parser)
    own = WorkerSettings(**shared | {"model": str(folder)})
    # The caller may be inside either mode, and buffers made there would be of no use to the engine's threads.
    with torch.inference_mode(False), torch.device("cpu"):
        group = start_ranks(own, POLICY, own_process=False)
        with group.starting() if group else nullcontext():
            worker = Worker(own, POLICY.role, load(own, POLICY, group=group), alone=True)
    limits, secret = worker.announcement, settings.fleet_secret.get_secret_value()
    fleet = Fleet([], secret, None, settings.routing_policy, limits.text_digest)
    service = Service(settings.model, text, fleet, Metrics(fleet, settings.model), "never")
    tenant = Tenants([], secret).identify(b"")  # that of a `kvferry serve` without keys, so they share a disk cache
    assert tenant is not None
    return worker, _Parts(service, limits, tenant.salt, Flight(limits.seats))
