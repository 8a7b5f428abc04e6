"""The dialling rule is a pure function: these tests send nothing anywhere."""

import pytest

from protocol.network.records import may_dial

PUBLIC = ["8.8.8.8:8091", "172.32.0.1:1", "[2606:4700::1111]:65535", "[::ffff:8.8.8.8]:443"]
PRIVATE = [
    *("127.0.0.1:80", "127.9.9.9:80", "10.0.0.1:80", "172.16.0.1:80", "192.168.1.1:80", "100.64.0.1:80"),
    *(
        "169.254.169.254:80",
        "192.0.0.192:80",
        "[::1]:80",
        "[0:0:0:0:0:0:0:1]:80",
        "[fe80::1]:80",
        "[fd00::1]:80",
    ),
    *("[fec0::1]:80", "[::ffff:127.0.0.1]:80", "[::ffff:a00:1]:80", "[2002:7f00:1::]:80", "[2001::1]:80"),
]
NEVER = [
    *("0.0.0.0:80", "0.1.2.3:80", "[::]:80", "[::ffff:0.0.0.0]:80", "224.0.0.1:80", "[ff02::1]:80"),
    *("255.255.255.255:80", "240.0.0.1:80", "[::127.0.0.1]:80", "[64:ff9b::7f00:1]:80", "[fe80::1%eth0]:80"),
    *(
        "localhost:80",
        "example.org:80",
        "unix:80",
        "unix:/run/x.sock",
        "dns:///8.8.8.8:80",
        "ipv4:8.8.8.8:80",
    ),
    *(
        "127.1:80",
        "2130706433:80",
        "0x7f.0.0.1:80",
        "0177.0.0.1:80",
        "８.8.8.8:80",
        "8.8.8.8.:80",
        "[8.8.8.8]:80",
    ),
    *("", "8.8.8.8", "8.8.8.8:", "8.8.8.8:0", "8.8.8.8:65536", "8.8.8.8:٨٠", "8.8.8.8:80\n", " 8.8.8.8:80"),
    *("8.8.8.8:80,127.0.0.1:80", "8.8.8.8:80@127.0.0.1:80", "2606:4700::1111:80"),
]


@pytest.mark.parametrize("address", [*PUBLIC, *PRIVATE, *NEVER])
def test_a_private_address_is_dialled_only_if_the_charter_allows(address):
    assert may_dial(address, allow_private=False) == (address in PUBLIC)
    assert may_dial(address, allow_private=True) == (address not in NEVER)
