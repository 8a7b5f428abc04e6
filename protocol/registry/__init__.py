"""Where neurons find each other: signed records, and the two registries that hold them.
`sqlite` serves one machine; `dht` serves many, through the hivemind peer in `node`."""
