"""The dashboard in a browser, following a real validator that the test steps."""

import functools
import itertools
import json
import re
import socket
import time
from types import SimpleNamespace

import pytest
from anyio.from_thread import start_blocking_portal
from bittensor_core import Keypair
from loguru import logger

from neurons.commands.explain import Explain
from neurons.commands.table import Table
from neurons.config.web import DashboardSettings
from neurons.report.folder import read_report, state_folder
from neurons.report.history import History
from neurons.validator.reporting import GONE_STEPS
from neurons.views.dashboard import server
from protocol import Hotkey
from tests.browser import PHONE, chromium, tab  # noqa: F401
from tests.network import Network
from tests.peers import UNSEEN_TEXT, Honest, Librarian

# ruff: noqa: F811 - fixtures
pytestmark = pytest.mark.slow

# Keeps each plot where a test can read what it draws.
SPY = """Object.defineProperty(window, "uPlot", {get: () => window.spied, set(Plot) {
  window.spied = function (options, data, box) { return (box.plot = new Plot(options, data, box)); };
}})"""
LOSS, WEIGHT = "[data-chart=loss]", "[data-chart=weight]"


class Live:
    """A network whose event loop has a thread of its own, since the browser's driver takes this one."""

    def __init__(self, portal, network, url, tab):
        self.call, self.network, self.url, self.tab = portal.call, network, url, tab
        self.seeds = itertools.count()

    @functools.cached_property
    def validator(self):
        return self.start()

    def start(self, *flags):
        viewers = [History(state_folder(self.network.hotkey.address)).record]
        flags = ["--neuron.synapses=stream", "--stream.span_bytes=24", *flags]
        self.validator = self.call(lambda: self.network.validator(*flags, viewers=viewers))
        return self.validator

    def serve(self, name, skill=1.0):
        """Under a fixed key, which fixes the rows that it gets."""
        hotkey = Hotkey(Keypair.create_from_seed(bytes([next(self.seeds)]) * 32))
        return self.call(self.network.serve, Honest(skill, name), hotkey)

    def steps(self, count, page=None):
        for _ in range(count):
            report = self.call(self.validator.step)
        if page:
            page.locator(f"#step:text-is('{report['step']}')").wait_for()
        return report

    def open(self, path="", **options):
        self.seen = self.tab(**options)
        self.seen.page.add_init_script(SPY)
        self.seen.page.goto(path if "://" in path else self.url + path)
        return self.seen.page


@pytest.fixture
def live(home, tmp_path, tab):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Network(tmp_path)) as network,
        server.serve_dashboard(DashboardSettings(port=port), lambda: state_folder(network.hotkey.address)),
    ):
        live = Live(portal, network, f"http://127.0.0.1:{port}/", tab)
        yield live
        assert [fault for fault in live.seen.faults if "404" not in str(fault)] == []


def drawn(chart):
    """The steps in view, and the values of each line that is shown, by its label."""
    found = chart.evaluate(
        """async ({plot}) => (await 0, {
            steps: [plot.scales.x.min, plot.scales.x.max],
            lines: plot.series.map((line, at) => [line.label, line.show, plot.data[at]]).slice(1),
        })"""
    )
    lines = {label.partition("\u2069")[0][1:]: data for label, shown, data in found["lines"] if shown}
    return SimpleNamespace(steps=found["steps"], lines=lines)


def points(chart, *shares):
    """Places across the plot, at half its height."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".u-over").bounding_box()
    return [{"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2} for share in shares]


def wait_for_pulse(page, state):
    page.locator(f"#pulse:text-is('{state}')").wait_for()


def test_zoom_a_hidden_line_and_selected_text_hold_when_peers_swap_ranks_or_join(live):
    first, _, _ = live.serve("first"), live.serve("second", 0.6), live.serve("third", 0.3)
    live.steps(5)
    page = live.open()
    chart, names = page.locator(LOSS), page.locator("#ranking a.model")
    assert "zoom" in page.locator(".hint").inner_text()
    start, end = points(chart, 0.25, 0.75)
    page.mouse.move(**start)
    page.mouse.down()
    page.mouse.move(**end)
    page.mouse.up()
    chart.locator(".u-label", has_text="third").click()
    names.nth(1).evaluate("link => (link.focus(), getSelection().selectAllChildren(link))")

    live.call(first.axon.stop)
    live.steps(4, page)
    assert names.all_text_contents() == ["second", "third", "first"]
    live.serve("fourth", 0.1)
    live.steps(1, page)
    assert drawn(chart).steps == pytest.approx([2, 4], abs=0.05)
    assert set(drawn(chart).lines) == {"first", "second", "fourth"}
    assert page.evaluate("[getSelection().toString(), document.activeElement.text]") == ["second"] * 2
    page.mouse.dblclick(**points(chart, 0.5)[0])
    assert drawn(chart).steps == [1, 10]


def test_a_phone_zooms_by_a_drag_or_a_pinch_and_goes_back_by_a_button_or_a_restart(live):
    live.serve("one")
    live.steps(9)
    page = live.open(**PHONE)
    chart, screen = page.locator(LOSS), page.context.new_cdp_session(page)

    def touch(*places):
        for kind, shares in zip(["touchStart", "touchMove", "touchEnd"], [*places, []], strict=True):
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points(chart, *shares)})
        page.locator(".unzoom").wait_for()

    for gesture in (([0.25], [0.75]), ([0.375, 0.625], [0.25, 0.75])):
        touch(*gesture)
        assert drawn(chart).steps == pytest.approx([3, 7], abs=0.1)
        page.get_by_role("button", name="Show all steps").tap()
        page.locator(".unzoom").wait_for(state="hidden")
        assert drawn(chart).steps == [1, 9]
    touch([0.5], [0.9])
    live.start("--neuron.restart")
    live.steps(2, page)
    assert drawn(chart).steps == [1, 2] and not page.locator(".unzoom").is_visible()


def test_on_a_phone_every_name_is_shown_as_written_can_be_tapped_and_is_told_apart(live):
    long = "an-organisation/a-model-with-a-very-long-name-trained-for-many-steps-"
    written = ["twin", "twin", f"{long}a", f"{long}b", "مدل\u200cها", "日本語\u3000モデル"]
    for name in [*written, "", " \u200c", "\u3164"]:
        live.serve(name)
    live.steps(1)
    page = live.open(**PHONE)
    shown = []
    for row in page.locator("#ranking tbody tr").all():
        link, uid = row.locator("a.model"), row.locator(".uid")
        assert uid.is_visible() and link.bounding_box()["width"] > 20
        assert row.locator(".name").evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        shown.append((int(uid.inner_text()), link.inner_text()))
    assert sorted(shown) == list(enumerate([*written, *["no name"] * 3]))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_role("link", name="no name").first.tap()
    page.locator("h1", has_text="no name").wait_for()


def test_a_page_is_live_while_the_validators_heartbeat_is_on_time_and_then_plainly_stale(live, monkeypatch):
    def table_notes():
        handler = logger.add((notes := []).append, level="WARNING")
        Table.parse([]).run()
        logger.remove(handler)
        return notes

    live.serve("one")
    page, membership, hotkey = live.open(), live.network.membership, live.network.hotkey
    wait_for_pulse(page, "waiting")
    page.clock.set_system_time(time.time() + 7200)
    membership.announce_validator(hotkey)
    live.steps(1, page)
    wait_for_pulse(page, "live")
    assert page.locator("#age").inner_text().endswith(" s ago")
    with monkeypatch.context() as patch:  # as if it had been suspended; its record lasts 600 s
        for module in ("neurons.views.dashboard.server", "neurons.report.folder"):
            patch.setattr(f"{module}.time", SimpleNamespace(time=lambda: time.time() + 310))
        wait_for_pulse(page, "offline")
        assert page.locator("#age").inner_text().endswith(" min ago")
    wait_for_pulse(page, "live")
    status, colour = page.locator(".status.ok"), "pill => getComputedStyle(pill).color"
    green = status.evaluate(colour)
    assert not page.locator("#stale").is_visible() and table_notes() == []
    membership.withdraw(hotkey)
    wait_for_pulse(page, "offline")
    assert "validator is not running" in page.locator("#stale").inner_text()
    assert status.evaluate(colour) != green and "not running" in table_notes()[0]


def test_a_stopped_champion_is_named_its_line_falls_to_zero_and_a_newcomers_starts_where_it_joined(live):
    champion, _ = live.serve("champion"), live.serve("other", 0.5)
    assert live.steps(6)["champion"] == champion.key
    live.network.membership.withdraw(champion.hotkey)
    live.serve("late", 0.5)
    live.steps(2)
    page = live.open()
    assert "(champion), has stopped, so UID 1 (other) stands in" in page.locator("#news").inner_text()
    assert page.locator("td.rank").first.inner_text() == "☆1" and "★" not in page.inner_text("main")
    assert page.locator(f"[data-key='{champion.key}'] .interval svg").text_content().strip() == "←"
    lines = drawn(page.locator(WEIGHT)).lines
    assert lines["champion"][5] > 0.5 and lines["champion"][6:] == [0, 0]
    assert lines["late"][:6] == [None] * 6


def test_a_validator_that_restarts_before_its_servers_shows_their_last_results(live, capsys):
    servers = live.serve("best"), live.serve("other", 0.5)
    before = [peer["bpb"] for peer in live.steps(2)["peers"]]
    for stopped in servers:
        live.network.membership.withdraw(stopped.hotkey)
    live.start().board.step += 2 * GONE_STEPS  # however long they take
    live.steps(1)
    page = live.open()
    assert page.locator("#ranking td.state").all_inner_texts() == ["gone"] * 2
    assert [float(text.split()[0]) for text in page.locator("td.loss").all_inner_texts()] == pytest.approx(
        before, abs=5e-4
    )
    assert drawn(page.locator(LOSS)).lines["best"][1] == pytest.approx(before[0], abs=1e-4)
    Table.parse([]).run()
    table = capsys.readouterr().out
    assert f"{before[0]:.3f}" in table and "No servers yet" not in table + page.inner_text("main")
    page.get_by_role("link", name="best").first.click()
    page.locator("#why li", has_text="It has stopped").wait_for()
    live.call(live.network.serve, servers[0].service, servers[0].hotkey)
    page.locator("#why li", has_text="It is back now").wait_for()


def test_the_page_that_stands_alone_has_every_peers_curves(live, tmp_path):
    live.serve("one")
    report, folder = live.steps(1), live.validator.folder
    # More than are drawn before any scrolling.
    others = [
        {"uid": at, "hotkey": f"{at:08}", "model": f"peer {at}", "bpb": 3 + at / 10} for at in range(1, 24)
    ]
    peers = report["peers"] = [report["peers"][0] | other for other in [{}, *others]]
    (folder / "report.json").write_text(json.dumps(report))
    History(folder).record(read_report(folder))
    Table.parse(["--html", str(tmp_path / "table.html")]).run()
    page = live.open((tmp_path / "table.html").as_uri())
    for peer in (peers[1], peers[-1]):
        page.locator(f"#ranking a[href$='{peer['hotkey']}']").click()
        part = page.locator(f"[id='{peer['hotkey']}']")
        part.locator("canvas").first.wait_for()
        assert drawn(part.locator(LOSS)).lines[peer["model"]][-1] == pytest.approx(peer["bpb"], abs=1e-4)
        assert set(drawn(part.locator(WEIGHT)).lines) == {peer["model"], peers[0]["model"]}


def test_a_peers_page_gives_explains_reasons_and_follows_the_consensus(live, capsys):
    favoured, other = live.serve("favoured"), live.serve("other", 0.5)
    live.steps(2)
    page = live.open(f"peer/{favoured.key}")
    live.call(live.validator.publish)
    for _ in range(2):
        live.network.membership.publish_weights(Hotkey.generate(), {favoured.key: 0.1, other.key: 0.9}, b"")
    page.locator(".consensus", has_text="of 3 validators").wait_for()
    Explain.parse([favoured.key, "--json"]).run()
    found = json.loads(capsys.readouterr().out)
    (own,) = (opinion for opinion in found["validators"] if opinion["source"] == "report")
    assert found["cause"] == "clipped"
    expected = [reason["text"] for reason in own["reasons"] + found["network"]]
    figure = page.locator("dl div", has_text="Bits per byte").locator("dd").inner_text()
    assert figure.replace("±", "± ").strip() in page.locator("#why").inner_text()
    assert page.locator("#why :is(li, .consensus)").all_text_contents() == expected


def test_rows_that_stand_out_are_marked_and_their_file_stays_text(live, tmp_path):
    path = tmp_path / "<img src=x>.txt"
    path.write_text(f"{UNSEEN_TEXT[:40_000]}\n\n{UNSEEN_TEXT[40_000:]}")
    live.start(f"--dataset.path={path}", "--stream.rows=64")
    live.serve("honest")
    reader = live.call(live.network.serve, Librarian([UNSEEN_TEXT[:40_000]]))
    (count,) = (peer["standout_rows"] for peer in live.steps(1)["peers"] if peer["hotkey"] == reader.key)
    page = live.open(**PHONE)
    assert page.locator(".standouts").all_inner_texts() == [f"{count} rows stand out"]
    for address in ("", f"peer/{reader.key}"):
        page.goto(live.url + address)
        assert re.search(rf"{count} from document 1 of .*<img src=x>\.txt", page.inner_text("main"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_an_unknown_peers_page_is_404_until_the_peer_is_listed(live):
    late = live.serve("late")
    page = live.open()
    assert page.goto(f"{live.url}peer/{late.key}").status == 404
    live.steps(1, page)
    assert "late" in page.locator("h1").inner_text()
    assert page.goto(f"{live.url}peer/nobody").status == 404
    assert "lists no peer" in page.locator("main").inner_text()


def test_the_page_and_explain_show_the_duels_gaps_domains_and_changed_mark(live, tmp_path, capsys):
    half = len(UNSEEN_TEXT) // 2
    for name, text in {"early": UNSEEN_TEXT[:half], "late": UNSEEN_TEXT[half:]}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    live.start(
        "--dataset.batch_size=24", *(f"--dataset.domains={n}={tmp_path / n}.txt" for n in ("early", "late"))
    )
    holder, weak = live.serve("holder", 0.6), live.serve("weak", 0.3)
    live.steps(5)
    page, better = live.open(), live.serve("better")
    assert not page.locator("#duels").is_visible()
    for _ in range(20):
        if live.steps(1)["champion"] == better.key:
            break
    weak.service.bigrams = better.service.bigrams  # as if restarted with other weights
    live.serve("copy")
    report = live.steps(6, page)
    peers = {peer["model"]: peer for peer in report["peers"]}
    under_way, won = report["duels"][0], report["duels"][-1]
    assert (under_way["state"], won["state"]) == ("open", "won")

    victory = f"ahead by {-won['gap']:.4f}±{won['gap_ci']:.4f} in {won['rows']} rows"
    first, last = page.locator("#duels li").first, page.locator("#duels li").last
    assert "copy (UID 3) challenges better (UID 2)" in first.inner_text()
    assert "better (UID 2) took the title from holder (UID 0)" in last.inner_text()
    assert victory in last.inner_text()
    for row, is_past in ((first, False), (last, True)):
        end, margin = (float(row.locator(line).get_attribute("x2")[:-1]) for line in (".range", ".margin"))
        assert (end < margin) == is_past
    assert "To win" in first.inner_text()
    gap, domains = peers["holder"]["gap"], peers["holder"]["domains"]
    assert f"behind by {gap:.3f}" in page.locator(f"#ranking [data-key='{holder.key}'] .gap").inner_text()
    cells = page.locator(f"#domains [data-key='{holder.key}'] td").all_inner_texts()
    assert cells == [f"{own['bpb']:.3f} ±{own['bpb_ci']:.3f}" for own in domains.values()]
    assert page.locator("#ranking tr:has(.changed) a").all_inner_texts() == ["weak"]
    page.set_viewport_size(PHONE["viewport"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#domains .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    page.goto(f"{live.url}peer/{holder.key}")
    assert victory in page.locator("#why .duels").inner_text()
    assert f"{domains['late']['bpb']:.3f}" in page.locator("dl div", has_text="late").inner_text()

    def explained(*words):
        Explain.parse(words).run()
        return capsys.readouterr().out

    assert f"late {domains['late']['bpb']:.3f}" in explained("holder")
    live.call(live.validator.publish)
    (live.validator.folder / "report.json").unlink()  # as on the server's own machine
    assert "UID 3 (copy) challenges UID 2 (better)" in explained("holder")
    assert "UID 2 (better) took the title from UID 0 (holder)" in explained("holder")
    assert explained("better").count(victory) == explained("copy").count(f"in {under_way['rows']} rows") == 1
    (opinion,) = json.loads(explained("weak", "--json"))["validators"]
    assert opinion["changed"] and opinion["gap"] == pytest.approx(peers["weak"]["gap"], rel=0.01)
