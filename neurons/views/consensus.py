"""What the network's own rules, and the consensus of its validators, do to a peer."""

from collections.abc import Iterator

from neurons.views.reasons import Reason
from protocol.network.addresses import may_dial
from protocol.network.consensus import KAPPA
from protocol.network.metagraph import Metagraph, Neuron
from utils.log import many

UNCLIPPED = 0.99  # a share of the weight that is too near the whole to speak of clipping


def network_reasons(hotkey: str, metagraph: Metagraph) -> Iterator[Reason]:
    server = next((server for server in metagraph.servers if server.hotkey == hotkey), None)
    allow_private = metagraph.charter.allow_private if metagraph.charter else True
    if server and not may_dial(server.endpoint.address, allow_private=allow_private):
        text = "No validator here may dial its address. Announce a public one with --axon.external_ip."
        yield Reason("address", text, -1)
    if server is None:
        yield Reason("gone", "It is not registered now, so it has no incentive.")
    elif not metagraph.weights:
        text = (
            "No staked validator has published weights lately. One does so after its first step in which "
            "any server earns something; `logitnet check` tells whether this one would."
        )
        yield Reason("no weights", text)
    else:
        yield _consensus(server, metagraph)


def _consensus(server: Neuron, metagraph: Metagraph) -> Reason:
    votes, incentive = metagraph.votes(server.hotkey), server.incentive
    given = sum(vote.stake_share * vote.weight for vote in votes)
    left = sum(vote.stake_share * vote.clipped for vote in votes)
    result = (
        f"Its incentive is {incentive:.3f}, from the published weights of {many(len(votes), 'validator')}"
    )
    if left >= UNCLIPPED * given:
        return Reason("consensus", f"{result}; nothing is clipped.")
    kappa = metagraph.charter.kappa if metagraph.charter else KAPPA
    text = (
        f"The validators disagree. By stake they give it {given:.3f} on average, but a weight counts only up "
        f"to {max(vote.clipped for vote in votes):.3f}, the most that {kappa:.0%} of the stake supports. "
        f"That clips {1 - left / given:.0%} of it. {result}."
    )
    return Reason("clipped", text, left / given)
