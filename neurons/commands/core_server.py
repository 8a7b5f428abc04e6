"""core_server."""

import contextlib
import re
import zlib
from typing import ClassVar

from loguru import logger

from neurons.config.common import Logging, Prometheus, Wallet
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.config.server import AxonSettings, ServerNeuron
from neurons.config.train import LocalTrain, TrainDataset
from neurons.engine.worker import Worker
from neurons.model import memory
from neurons.model.loading import load_model
from neurons.model.names import kind_of, local_path, split_class
from neurons.node.membership import Heartbeat, join
from neurons.node.wallet import claim_hotkey
from protocol.errors import InputError
from protocol.storage import home
from utils.lifecycle import run_until_stopped
from utils.ports import listening_socket
from utils.settings import Command


class CoreServer(Command):
    """Serve a causal language model to validators."""

    positionals: ClassVar = {"MODEL": "neuron.model_name"}

    neuron: ServerNeuron
    axon: AxonSettings
    wallet: Wallet
    registry: RegistrySettings
    network: NetworkSettings
    dataset: TrainDataset
    train: LocalTrain
    prometheus: Prometheus
    logging: Logging

    def run(self) -> None:
        from neurons.server.serve import bind_port, loss_observer, serve
        from protocol.rpc.account import FILE, Account
        from utils.metrics import serve_metrics

        name = self.neuron.model_name
        declared = self.neuron.display_name or declared_name(name)
        if self.neuron.local_train and not self.dataset.path:
            raise InputError("--neuron.local_train needs text to train on. Give it with --dataset.path.")
        if "generate" in self.neuron.offer and not self.axon.max_generations:
            raise InputError("--axon.max_generations 0 switches off what --neuron.offer lists. Give one.")
        if self.dataset.path and not self.neuron.local_train:
            # Not an error: one settings file or environment may serve a validator too.
            logger.warning("--dataset.path has no use in a server without --neuron.local_train")
        bind_port(listening_socket, self.axon).close()  # a taken port is named before the model loads
        with contextlib.ExitStack() as stack:
            hotkey = stack.enter_context(claim_hotkey(self.wallet, key_name(name)))
            membership = stack.enter_context(
                join(self.registry, self.network, host=self.axon.ip, relayed=bool(self.axon.relay))
            )
            folder, quota = (
                home() / "servers" / hotkey.address,
                self.neuron.quota(chartered=membership.chartered),
            )
            account = Account(folder / FILE, declared, self.neuron.allow, quota)
            stack.callback(account.close)
            metrics = serve_metrics(self.prometheus.ip, self.prometheus.port)

            with memory.loading():
                from neurons.server.service import ModelService

                model = load_model(name, self.neuron)
                worker = Worker()
                stack.callback(worker.stop)
                service = ModelService(declared, model, worker, self.neuron.cache_bytes, self.neuron.choices)
            details, service.responder.observe = (
                ", ".join([model.precision, *model.origin]),
                loss_observer(metrics),
            )
            if self.neuron.local_train:
                from neurons.training.local import LocalTrainer

                trainer = LocalTrainer(name, self.neuron, self.dataset, self.train, folder)
                worker.when_idle(trainer.job(model, service.swap))
            del model  # or these weights would outlive a swap
            heartbeat = Heartbeat(membership, hotkey)
            run_until_stopped(serve(service, details, heartbeat, account, self.neuron, self.axon, metrics))


def declared_name(model: str) -> str:
    """The name as typed, or the last part of a folder or file: its whole path is nobody else's business."""
    path, class_name = local_path(model), split_class(model)[1]
    if not path:
        return model[:256]
    path = path.parent if path.name.endswith("config.json") else path
    last = path.resolve().name if path.is_dir() else path.name
    return (f"{last}:{class_name}" if class_name else last)[:256]


def key_name(model: str) -> str:
    """Named for the model, so that its scores are still its own when servers start in another order."""
    path, declared = local_path(model), declared_name(model)
    # Two runs' folders may well both be called `final`, and two long names may differ only at their ends.
    if path:
        tag = f"{zlib.crc32(bytes(path.resolve()) + split_class(model)[1].encode()):08x}"
    elif "@" in model or kind_of(model) == "gguf":
        tag = f"{zlib.crc32(model.encode()):08x}"
    else:
        tag = ""
    return "-".join(["server", *re.findall("[a-z0-9]+", f"{declared[:60]} {tag}".lower())])
