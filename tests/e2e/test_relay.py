"""A vendor behind NAT, and a firewall that drops every inbound connection."""

import contextlib
import importlib.util
import json
import re
import shlex
import shutil
import warnings

import psutil
import pytest

from tests.e2e.machines import Loopbacks, Namespaces, has_nat
from tests.e2e.swarm import Swarm
from tests.e2e.test_swarm import SECRET, SERVER_FLAGS, VALIDATOR_FLAGS, furnish, shows_secret
from tests.support import ROOT, wait_for

pytestmark = pytest.mark.slow

HOTKEY = r"5\w{47}"
ROWS = ["--stream.context_bytes=48", "--stream.span_bytes=64", "--compare.max_bytes=6000", "--dataset.seed=1"]
LISTENING = """
import json, psutil, sys
parent = psutil.Process(int(sys.argv[1]))
sockets = [each for process in (parent, *parent.children(True)) for each in process.net_connections()]
print(json.dumps([each.laddr for each in sockets if not each.raddr]))
"""


@pytest.fixture
def swarm(tmp_path):
    names = ["buyer", "relay", "router", "vendor"]
    with contextlib.ExitStack() as stack:
        machines = Namespaces(names, stack) if has_nat() else Loopbacks(names)
        with Swarm(machines, tmp_path) as swarm:
            swarm.frames = None
            if isinstance(machines, Namespaces):
                machines.hide("vendor", "router")
                swarm.frames = machines.capture("relay", tmp_path / "relay.frames")
            else:
                warnings.warn("no NAT can be made here: running on loopback, with no capture", stacklevel=1)
            furnish(tmp_path / "buyer", 0)
            shutil.copytree(tmp_path / "buyer/model", tmp_path / "vendor/model")
            yield swarm


def only_port(swarm, server):
    """The one address on which the vendor's server and its children listen, which must be on loopback."""
    [(ip, port)] = json.loads(swarm.run("vendor", "python", "-c", LISTENING, server.popen.pid))
    assert ip.removeprefix("::ffff:") == "127.0.0.1"
    return f"127.0.0.1:{port}"


def check_the_capture(swarm, relay):
    if swarm.frames:
        assert f"has joined from {swarm.machines.ips['router']}" in relay.output
        assert (
            swarm.frames.read_bytes().count(b"\x17\x03\x03") > 40
        )  # TLS records: the challenges passed here
        assert SECRET in (swarm.root / "buyer/text.txt").read_text() and not any(shows_secret(swarm.frames))


def test_the_manuals_steps_give_a_verified_result_with_the_bits_of_a_direct_comparison(swarm):
    section = (ROOT / "docs/compare.md").read_text().split("## The buyer and the vendor")[1].split("\n## ")[0]
    steps = [
        line for block in re.findall(r"```sh\n(.*?)\n *```", section, re.S) for line in block.split("\n")
    ]
    wallet, serve, relay, compare, verify = steps[:5]
    ip = swarm.machines.ips["relay"]
    ours = {
        "203.0.113.7": ip,
        "0.0.0.0": ip,
        "./our-model": "model",
        " gpt2": "",
        "docs/": "text.txt",
        "&": "",
    }

    def typed(line):
        for theirs, mine in ours.items():
            line = line.replace(theirs, mine)
        return shlex.split(line)

    def bits(path):
        result = json.loads((swarm.root / path).read_text())
        assert [(each["status"], each["signed"]) for each in result["entrants"]] == [("ok", True)]
        return [score["microbits"] for each in result["challenges"] for score in each["scores"].values()]

    ours["BUYER_HOTKEY"] = re.search(HOTKEY, swarm.run("buyer", *typed(wallet)))[0]
    server = swarm.start("vendor", *typed(serve), *SERVER_FLAGS[1:]).wait_for("--relay.allow")
    key = ours["VENDOR_HOTKEY"] = re.search(f"--relay.allow ({HOTKEY})", server.output)[1]
    first = swarm.start("relay", *typed(relay)).wait_for("has joined")
    server.wait_for(f"hotkey {key}, address {ip}:8490,")
    assert "through a relay, TLS, 1 listed caller only, offers score," in server.output
    inside = only_port(swarm, server)
    assert not any("libtorch" in each.path for each in psutil.Process(first.popen.pid).memory_maps())

    first.popen.kill()
    first.popen.wait()
    second = swarm.start("relay", *typed(relay)).wait_for("has joined")
    swarm.run("buyer", *typed(compare), *ROWS)
    swarm.run("buyer", *typed(verify))
    check_the_capture(swarm, second)

    buyers = ["--dataset.path=../buyer/text.txt", "--wallet.path=../buyer/home/wallets", *ROWS]
    swarm.run("vendor", "logitnet", "compare", f"{key}@{inside}", *buyers, "--output=direct.json")
    assert bits("buyer/result.json") == bits("vendor/direct.json") != []
    assert (server.stop(), second.stop()) == (0, 0)
    assert "Traceback" not in server.output + second.output


@pytest.mark.skipif(not importlib.util.find_spec("hivemind"), reason="needs the extra [swarm]")
def test_a_validator_under_a_charter_ranks_a_vendor_whose_dht_peer_has_no_port_either(swarm):
    staked, key = (
        re.search(HOTKEY, swarm.run(name, "logitnet", "wallet", "new"))[0] for name in ("buyer", "vendor")
    )
    swarm.run("buyer", "logitnet", "network", "create", "charter.json", "--allow-private", "--work_bits=8")
    swarm.run("buyer", "logitnet", "network", "stake", staked, 1, "--network.charter=charter.json")
    shutil.copy(swarm.root / "buyer/charter.json", swarm.root / "vendor")
    validator = swarm.neuron("buyer", "core_validator", *VALIDATOR_FLAGS, "--neuron.synapses=stream")
    listen = f"--relay.ip={swarm.machines.ips['relay']}", "--relay.port=0"
    relay = swarm.start("relay", "logitnet", "relay", *listen, "--relay.allow", key).wait_for("ready")
    address = re.search(r"address (\S+),", relay.output)[1]
    url = re.search(r"--registry.url \S+", validator.wait_for("--registry.url /").output)[0].split()

    own = "--wallet.hotkey=default", f"--axon.relay={address}"
    server = swarm.start("vendor", "core_server", *SERVER_FLAGS, *own, *swarm.join, *url).wait_for("ready")
    assert "TLS, staked validators only" in server.output
    swarm.ranking_goes_on(["buyer"], ["model"])
    only_port(swarm, server)
    assert swarm.report("buyer")["model"]["hotkey"] == key
    check_the_capture(swarm, relay)

    # The relay's callers arrive from loopback, and one with no stake is still refused.
    shutil.copy(swarm.root / "buyer/charter.json", swarm.root / "relay")
    stranger = swarm.start("relay", "logitnet", "query", "x", "--address", f"{key}@{address}", *swarm.join)
    assert stranger.popen.wait(120) == 1 and "only staked validators" in stranger.output

    # Its DHT peer is a neuron's, not a visitor's: it is started again, and goes on publishing.
    [peer] = (
        each for each in psutil.Process(server.popen.pid).children() if "registry" in str(each.cmdline())
    )
    peer.kill()
    server.wait_for("starts again")
    swarm.run("buyer", "logitnet", "network", "stake", key, 2, *swarm.join, *url)
    wait_for(lambda: key in swarm.metagraph("vendor").stakes)
    assert server.stop() == 0
    wait_for(lambda: not swarm.metagraph("buyer").servers)
