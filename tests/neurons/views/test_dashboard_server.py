import http.client
import re
import socket

import pytest

from neurons.report.folder import state_folder
from neurons.report.history import History
from tests.peers import Honest
from tests.support import Process, run


@pytest.mark.slow
async def test_the_command_waits_for_a_validator_then_serves_it_to_this_machines_names_alone(
    network, tmp_path
):
    with Process(tmp_path / "log", "logitnet", "dashboard", "--dashboard.port=0") as dashboard:
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", dashboard.wait_for("ready").output)[1])

        def get(path, **headers):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("GET", path, headers=headers)
            with connection.getresponse() as response:
                return response.status, response.read().decode()

        assert "Run core_validator" in get("/")[1] and get("/report.json")[0] == 503
        viewers = [History(state_folder(network.hotkey.address)).record]
        await network.validator(viewers=viewers).step()
        assert "No servers yet" in get("/")[1]
        server = await network.serve(Honest(model="the model"))
        for rule in ("stream", "next"):
            await network.validator(f"--neuron.rule={rule}", viewers=viewers).step()
            for path in ("/", f"/peer/{server.key}", "/report.json", "/table.csv"):
                assert get(path)[0] == 200 and "the model" in get(path)[1]
        assert "lists no peer" in get("/peer/nobody")[1]
        assert get("/report.json", Host="rebound.example")[0] == 403
        assert dashboard.stop() == 0 and "Traceback" not in dashboard.output


@pytest.mark.parametrize("flag", ["--html", "--csv"])
async def test_an_export_that_cannot_be_written_is_one_line(network, tmp_path, flag):
    await network.validator().step()
    result = run("logitnet", "table", flag, tmp_path)
    assert (
        result.returncode == 2 and result.stderr.count("\n") == 1 and f"{flag}: cannot write" in result.stderr
    )


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("logitnet", "dashboard", "--dashboard.port", port)
    assert result.returncode == 2 and f"port {port} is in use" in result.stderr
