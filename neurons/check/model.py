"""Will this model work? It is served on loopback, by the server's own code, for one validator step."""

import resource
import sys

import psutil
import torch

from neurons.check.findings import Findings
from neurons.check.tokenizer import check_tokenizer
from neurons.check.trial import FORWARD, STREAM, Trial, draw_challenge
from neurons.config.common import Compute
from neurons.config.validator import StepSettings
from neurons.engine.worker import Worker
from neurons.model.backend import LOSS_BUDGET, Backend
from neurons.model.loading import load_model
from neurons.scoring.examiner import Challenge
from neurons.server.service import ModelService
from protocol.endpoint import Endpoint, join_address
from protocol.identity import Hotkey
from protocol.network.charter import LOCAL_NETWORK
from protocol.rpc.axon import Axon

FULL = 0.8  # of the memory
LOOPBACK = "127.0.0.1"


async def check_model(name: str, compute: Compute, settings: StepSettings, findings: Findings) -> None:
    challenge = await draw_challenge(settings, spends=False)
    model = load_model(name, compute)
    findings.figures |= {"commit": model.commit, "base": model.base}
    if model.origin:
        findings.add("Loaded", ", ".join(model.origin))
    check_tokenizer(model.tokenizer, challenge.rows, findings)
    _window(model, challenge, findings)
    _precision(model, findings)
    hotkey, worker = Hotkey.generate(), Worker()
    try:
        axon = Axon(ModelService("check", model, worker), hotkey)
        endpoint = Endpoint(join_address(LOOPBACK, axon.bind(LOOPBACK, 0)), hotkey.address)
        await axon.start()
        try:
            trial = Trial(
                settings, challenge, findings, endpoint, Hotkey.generate(), LOCAL_NETWORK, compute.device
            )
            trial.fail(FORWARD, await trial.forward())
            _memory(model, findings)  # now, before the reference model adds its own
            trial.fail(STREAM, await trial.stream())
        finally:
            await axon.stop()
    finally:
        worker.stop()


def _window(model: Backend, challenge: Challenge, findings: Findings) -> None:
    needed = max(len(model.begin(model.tokenizer.encode(row.context + row.span))) for row in challenge.rows)
    findings.figures["window"] = model.window
    findings.add(
        "Context window",
        f"{model.window:,} tokens; the longest row takes {needed:,}",
        warning="It drops the start of a row, and so predicts worse. Serve a model with a longer window."
        if needed > model.window
        else None,
    )


def _precision(model: Backend, findings: Findings) -> None:
    loss, device = model.precision_loss, "gpu" if model.offloaded else str(model.device)
    findings.figures |= {"precision": model.precision, "device": device}
    findings.add(
        "Precision",
        f"{model.precision} on {device}" + f"; it loses {loss:.4f} nats a token" * bool(loss),
        warning="That makes it measurably worse. Use --neuron.precision auto."
        if loss >= LOSS_BUDGET
        else None,
    )


def _memory(model: Backend, findings: Findings) -> None:
    if model.device.type == "cuda":
        peak, total = torch.cuda.max_memory_reserved(model.device), torch.cuda.mem_get_info(model.device)[1]
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        total = psutil.virtual_memory().total
    findings.figures["memory_bytes"] = peak
    findings.add(
        "Memory",
        f"{peak / 2**30:.1f} GiB at the peak so far, of {total / 2**30:.1f} GiB",
        warning="That leaves little for streams. Serve a smaller model." if peak > FULL * total else None,
    )
