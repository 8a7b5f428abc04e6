"""A report as HTML. Every page carries its own style and scripts, so it asks no server for anything."""

import base64
import functools
import hashlib
import math
import time
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from neurons.report.history import History
from neurons.report.report import PeerReport, Report
from neurons.report.summary import short_key, summarise
from neurons.views.dashboard import charts
from neurons.views.duels import VERDICTS, WAIT, gap_source, lead, side, title_news, to_win
from neurons.views.explanation import network_reasons, validator_reasons
from neurons.views.prose import full_name, label, short_name, templates
from neurons.views.rules import VIEWS
from neurons.views.standouts import are_notable, standout_text
from protocol.network.metagraph import Snapshot, build_metagraph

SHADES = 5  # of the synergy matrix


def ranking_page(report: Report, history: History, network: Snapshot | None, *, alone: bool = False) -> str:
    """With `alone`, the peers' pages are part of it, and it does not follow a server."""
    peers = {peer.hotkey: peer for peer in report.peers}
    synergy = report.synergy
    values = [value for row in synergy.matrix for value in row if value is not None]
    return _render(
        "ranking.html",
        report,
        network,
        alone=alone,
        curves=charts.curves(report, history, report.peers if alone else report.peers[: charts.COLOURS]),
        scale=charts.loss_axis(report),
        pairs=[peers[hotkey] for hotkey in synergy.hotkeys] if values else [],
        shade=lambda value: math.ceil(SHADES * value / max(values)) if round(value or 0) else 0,
    )


def peer_page(report: Report, history: History, network: Snapshot | None, peer: PeerReport) -> str:
    """Its charts show the first in rank beside it."""
    curves = charts.curves(report, history, [peer, report.peers[0]])
    return _render("peer.html", report, network, peer=peer, curves=curves)


def notice_page(notice: str) -> str:
    return _environment().get_template("base.html").render(notice=notice)


def consensus_stamp(network: Snapshot | None) -> str:
    """Changes whenever the consensus may have: when weights are published, or a neuron comes or goes."""
    records = network.records if network else ()
    facts = sorted((record.hotkey, record.time if record.kind == "weights" else 0) for record in records)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _render(template: str, report: Report, network: Snapshot | None, **values: Any) -> str:
    rule = VIEWS[report.rule]
    summary = summarise(report)
    names = {short_key(peer.hotkey): label(peer.uid, peer.model) for peer in report.peers}
    metagraph = build_metagraph(network, time.time()) if network else None
    servers = {server.hotkey: server for server in metagraph.servers} if metagraph else {}
    return (
        _environment()
        .get_template(template)
        .render(
            report=report,
            rule=rule,
            when=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(report.time)),
            stamp=consensus_stamp(network),
            news=title_news(summary, names),
            star="☆" if report.claimant else "★",
            colours=charts.colours(report),
            duels_of=lambda peer: [d for d in report.duels if peer.hotkey in (d.challenger, d.champion)],
            reasons=lambda peer: validator_reasons(summary, peer.hotkey, names, servers.get(peer.hotkey)),
            consensus=lambda peer: network_reasons(peer.hotkey, metagraph) if metagraph else [],
            **values,
        )
    )


@functools.cache
def _asset(*names: str) -> str:
    return "\n".join(
        (files("neurons.views.dashboard") / "assets" / name).read_text("utf-8") for name in names
    )


def _style() -> str:
    return _asset("uplot/uPlot.min.css", "dashboard.css")


def _script() -> str:
    return f"/*\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js', 'charts.js', 'follow.js')}"


@functools.cache
def policy() -> str:
    """The content security policy: our one style and one script, by hash, and nothing from elsewhere."""
    style, script = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in (_style(), _script())
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style.decode()}'; script-src 'sha256-{script.decode()}'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = templates("neurons.views.dashboard")
    environment.filters["number"] = lambda value, spec: "–" if value is None else format(value, spec)
    environment.filters |= {"full_name": full_name, "short_name": short_name}
    environment.globals |= {"style": Markup(_style()), "script": Markup(_script()), "policy": policy()}
    environment.globals |= {"verdicts": VERDICTS, "wait": WAIT}
    for function in (lead, side, to_win, gap_source, standout_text, charts.gap_axis):
        environment.globals[function.__name__] = function
    environment.tests["standing_out"] = are_notable
    return environment
