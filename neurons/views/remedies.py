"""What each failure means, and what a server's operator can do about it."""

from neurons.config.validator import PROBATION_ANSWERS
from neurons.scoring.outcome import DISPLACED, SUSPECT
from protocol.errors import FailureKind

# A status, then the words that follow "the server", then the fix.
REMEDIES: dict[str, tuple[str, str]] = {
    FailureKind.TIMEOUT: (
        "is too slow",
        "Serve a smaller model, use a GPU, or give the server more cores.",
    ),
    FailureKind.NAN: (
        "gives NaN or infinity",
        "Try --neuron.precision float32. If that fails too, the weights are damaged: get them again.",
    ),
    FailureKind.UNREACHABLE: (
        "cannot be reached",
        "Check that it runs, then --axon.ip, --axon.external_ip, --axon.external_port and the firewall.",
    ),
    FailureKind.UNAUTHENTICATED: (
        "fails the signature check",
        "Set the clock by NTP, and use the network's --network.charter.",
    ),
    DISPLACED: (
        "is not at its address, where another server answers",
        "If it has stopped, start it again. If it runs, check --axon.external_ip and --axon.external_port.",
    ),
    FailureKind.VERSION: ("runs another version of logitnet", "Upgrade whichever side is older."),
    FailureKind.DENIED: (
        "refuses the caller",
        "Add the caller to --neuron.allow or lower --neuron.blacklist.stake, and use the latest charter.",
    ),
    FailureKind.NOT_OFFERED: (
        "does not offer what the rule ranks by",
        "Add it to --neuron.offer: `score` for the stream rule, and `topk` for the next rule.",
    ),
    FailureKind.OVER_QUOTA: ("has scored all that it allows this caller", "Raise --neuron.quota_bytes."),
    FailureKind.BUSY: (
        "turns queries away as busy",
        "Lower --neuron.blacklist.time, or raise --axon.max_queue and --axon.max_streams.",
    ),
    FailureKind.BAD_REQUEST: (
        "refuses the query as over a limit",
        "The validator must ask for less.",
    ),
    FailureKind.BAD_REPLY: (
        "sends replies that are not valid",
        "Upgrade logitnet, and save the model with its own tokenizer.",
    ),
    FailureKind.SERVER_ERROR: (
        "fails with an error",
        "The server's log has the cause; too little memory is a common one.",
    ),
    SUSPECT: (
        "predicts so well that it has very likely seen the text",
        f"Score it on private text, with --dataset.path; {PROBATION_ANSWERS} clean answers clear the mark.",
    ),
}


def remedy(status: str) -> tuple[str, str]:
    return REMEDIES.get(status, ("fails in a way that this version does not know", "Upgrade logitnet."))
