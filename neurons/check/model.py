"""Will this model work? It is served on loopback, by the server's own code, for one validator step."""

import os
import resource
import sys
from collections.abc import Iterator, Sequence

import psutil
import torch

from neurons.check.findings import Findings
from neurons.check.trial import FORWARD, STREAM, Trial, draw_challenge
from neurons.config.common import Compute
from neurons.config.validator import StepSettings
from neurons.engine.worker import Worker
from neurons.model.backend import LOSS_BUDGET, Backend
from neurons.model.loading import load_model
from neurons.model.tokenizer import Tokenizer
from neurons.sampling.row import Row
from neurons.scoring.examiner import Challenge
from neurons.server.service import ModelService
from protocol.endpoint import Endpoint, join_address
from protocol.identity import Hotkey
from protocol.network.charter import LOCAL_NETWORK
from protocol.rpc.axon import Axon
from protocol.vocab.segment import LACKING, LACKING_BITS, SPACE_MARK, Segmenter

FULL = 0.8  # of the memory
SHOWN_CHARS = 12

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
        service = ModelService("check", model, worker)
        service.responder.prepare()
        axon = Axon(service, hotkey)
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
    needed = max(
        len(model.read(row.context)) + len(model.tokenizer.cut(*row.target)) for row in challenge.rows
    )
    findings.figures["window"] = model.window
    findings.add(
        "Context window",
        f"{model.window:,} tokens; the longest row takes {needed:,}",
        warning="It drops the start of a row, and so predicts worse. Serve a model with a longer window."
        if needed > model.window
        else None,
    )


def _precision(model: Backend, findings: Findings) -> None:
    offloaded = model.gpu_bytes is not None and model.device.type == "cpu"  # by llama.cpp
    loss, device = model.precision_loss, "gpu" if offloaded else str(model.device)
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


def check_tokenizer(tokenizer: Tokenizer, rows: Sequence[Row], findings: Findings) -> None:
    size = len(tokenizer.tokens)
    warnings = [*_cutting(tokenizer, rows), *_spelling(tokenizer, rows)]
    findings.figures |= {"tokenizer": tokenizer.kind, "vocabulary": size}
    findings.add("Tokenizer", f"{tokenizer.kind}, {size:,} tokens", warning=" ".join(warnings) or None)


def _cutting(tokenizer: Tokenizer, rows: Sequence[Row]) -> Iterator[str]:
    """What a validator's cut of the spans loses."""
    segmenter, spans = Segmenter(tokenizer.vocabulary), [row.span for row in rows]
    longest = [[piece.token for piece in segmenter.cut(span.encode())] for span in spans]
    lacking = sum(ids.count(LACKING) for ids in longest)
    if tokenizer.vocabulary.undeclared_cut:
        yield (
            "It has no tokenizer.json that validators can run, so they cut text by longest match, which "
            "costs bits. Where the model comes with a fast tokenizer, save it with that."
        )
    if lacking:
        yield (
            f"It cannot spell {lacking:,} of the {len(''.join(spans).encode()):,} bytes scored, and each "
            f"costs {LACKING_BITS:g} bits. A model with a byte-level tokenizer would not pay that."
        )


def _spelling(tokenizer: Tokenizer, rows: Sequence[Row]) -> Iterator[str]:
    """Where the tokenizer's own tokens are not the text."""
    cuts = [
        (text, tokenizer.encode(text))
        for text in (row.context + row.span if isinstance(row.context, str) else row.span for row in rows)
    ]
    changed = [(text, tokenizer.decode(ids)) for text, ids in cuts if not tokenizer.spells(ids, text)]
    if changed:
        text, spelled = (each.lstrip(" ") for each in changed[0])
        at = len(os.path.commonprefix([text, spelled]))  # noqa: RUF071 - texts, not paths
        yield (
            f"Its own cut does not spell the text in {len(changed)} of {len(rows)} rows: "
            f"{text[at : at + SHOWN_CHARS]!r} becomes {spelled[at : at + SHOWN_CHARS]!r}. Validators charge "
            "for the true text, in tokens that the model does not expect. Check the tokenizer's normalizer."
        )
    elif any(SPACE_MARK in tokenizer.decode(ids) and SPACE_MARK not in text for text, ids in cuts):
        yield (
            f"Its own cut does not spell the text: with no piece for {SPACE_MARK}, it writes a space as "
            "three byte tokens. The stream scores these as the model writes them; other synapses cannot."
        )
