"""Several machines on one: network namespaces on a private switch, or else separate loopback addresses."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil

# It ends with its input, like the `cat` that holds a namespace, so neither outlives a killed test.
CAPTURE = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
with open(sys.argv[1], "wb", buffering=0) as file:
    print(flush=True)
    while sys.stdin not in select.select([sys.stdin, tap], [], [])[0]:
        frame, (_, _, direction, *_) = tap.recvfrom(1 << 17)
        if direction != socket.PACKET_OUTGOING:
            file.write(frame)
"""
FIREWALL = """
table inet firewall {
    chain input {
        type filter hook input priority 0; policy drop; iif lo accept; ct state established accept;
    }
    chain forward {
        type filter hook forward priority 0; policy drop; iifname inside accept; ct state established accept;
    }
    chain nat { type nat hook postrouting priority 100; iifname inside masquerade; }
}
"""
AS_ROOT = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]


def has_namespaces():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    probe = ["unshare", *AS_ROOT, "--net", "sh", "-c", "ip link add type bridge && ip link add type veth"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def has_nat():
    if not has_namespaces() or not shutil.which("nft"):
        return False
    probe = ["unshare", *AS_ROOT, "--net", "nft", "--file", "-"]
    return subprocess.run(probe, input=FIREWALL.encode(), capture_output=True).returncode == 0


class Namespaces:
    """The namespaces have no names and no route out. Each lives only while a process is in it."""

    def __init__(self, names, stack):
        self.ips = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        self._stack, hold = stack, ["--net", "sh", "-c", "echo; exec cat"]
        self._pids = {"switch": self._keep(["unshare", *AS_ROOT, *hold])}
        for bridge in ("main", "island"):
            self._ip("switch", f"link add name {bridge} up type bridge")
        for name, ip in self.ips.items():
            pid = self._pids[name] = self._keep([*self.prefix("switch"), "unshare", *hold])
            self._ip("switch", f"link add to-{name} up master main type veth peer name eth0 netns {pid}")
            self._ip(name, "link set lo up", f"address add {ip}/24 dev eth0", "link set eth0 up")

    def prefix(self, name):
        user = ["--user", "--preserve-credentials"] if AS_ROOT else []
        return ["nsenter", f"--target={self._pids[name]}", *user, "--net"]

    @contextlib.contextmanager
    def partition(self, processes):
        """The machines named in `processes` reach each other, and no others."""
        self._ip("switch", *(f"link set to-{name} master island" for name in processes))
        yield
        self._ip("switch", *(f"link set to-{name} master main" for name in processes))

    def hide(self, name, router):
        """Move a machine behind another's NAT. Both then drop every inbound connection."""
        self._ip(
            router,
            f"link add inside up type veth peer name eth1 netns {self._pids[name]}",
            "address add 192.168.7.1/24 dev inside",
        )
        home = "address add 192.168.7.2/24 dev eth1", "link set eth1 up", "route add default via 192.168.7.1"
        self._ip(name, "link delete eth0", *home)
        self.ips[name] = "192.168.7.2"
        script = "echo 1 >/proc/sys/net/ipv4/ip_forward && nft --file -"
        for machine in (name, router):
            subprocess.run([*self.prefix(machine), "sh", "-c", script], input=FIREWALL.encode(), check=True)

    def capture(self, name, path):
        """Write to `path` every frame that arrives at a machine, or at "switch"."""
        self._keep([*self.prefix(name), sys.executable, "-c", CAPTURE, path])
        return path

    def _keep(self, line):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self._stack.enter_context(subprocess.Popen(line, **pipes))
        assert process.stdout.readline()
        return process.pid

    def _ip(self, name, *commands):
        line = [*self.prefix(name), "ip", "-batch", "-"]
        subprocess.run(line, input="\n".join(commands) + "\n", text=True, check=True)


class Loopbacks:
    def __init__(self, names):
        self.ips = {name: f"127.0.0.{number}" for number, name in enumerate(names, 2)}

    def prefix(self, name):
        return []

    @contextlib.contextmanager
    def partition(self, processes):
        """With no link to cut, the machines are frozen: to the others that looks the same."""
        parents = [psutil.Process(process.popen.pid) for process in processes.values()]
        with contextlib.ExitStack() as thaw:
            for process in [member for parent in parents for member in (parent, *parent.children(True))]:
                process.suspend()
                thaw.callback(process.resume)
            yield
