// Keeps an open page up to date. The server renders it; this changes only the nodes that differ.
(() => {
  "use strict";
  const POLL_MS = 1000;
  const TIMEOUT_MS = 5000;
  const STALE = {
    offline: "Out of date: the validator is not running. This is how things stood at its last step.",
    "not connected": "Out of date: the dashboard does not answer. This is the last that it showed.",
  };
  const kind = (node) => `${node.nodeName} ${node.dataset?.key}`;

  // Makes `node` like `model`. A child is matched by its data-key, or else by its order among its kind.
  function morph(node, model) {
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (node.nodeValue !== model.nodeValue) node.nodeValue = model.nodeValue;
      return;
    }
    for (const { name } of [...node.attributes]) if (!model.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    const spare = [...node.childNodes];
    const children = [...model.childNodes].map((wanted) => {
      const at = spare.findIndex((child) => kind(child) === kind(wanted));
      if (at < 0) return wanted;
      morph(spare[at], wanted);
      return spare.splice(at, 1)[0];
    });
    spare.forEach((child) => child.remove());
    children.forEach((child, at) => child === node.childNodes[at] || node.insertBefore(child, node.childNodes[at] ?? null));
  }

  function update(page) {
    const parts = (root) => [...root.querySelectorAll("[data-live]")];
    const ids = (root) => parts(root).map((part) => part.id).join();
    if (ids(page) !== ids(document)) return location.reload();
    // A row that moves loses the focus and the selection, so both are put back.
    const [focused, selection] = [document.activeElement, getSelection()];
    const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
    for (const part of parts(page)) morph(document.getElementById(part.id), part);
    focused.focus({ preventScroll: true });
    if (!isCollapsed && anchorNode.isConnected && focusNode.isConnected) {
      const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
      selection.setBaseAndExtent(...within(anchorNode, anchorOffset), ...within(focusNode, focusOffset));
    }
    Object.assign(document.body.dataset, page.body.dataset);
    document.dispatchEvent(new Event("updated"));
  }

  function showPulse(state, age) {
    const pulse = document.getElementById("pulse");
    if (pulse.textContent !== state) pulse.textContent = pulse.className = state;
    document.getElementById("age").textContent = age ? ` · last step ${age} ago` : "";
    const [banner, warning] = [document.getElementById("stale"), STALE[state] ?? ""];
    if (banner.textContent !== warning) Object.assign(banner, { textContent: warning, hidden: !warning });
  }

  async function poll() {
    const { shown, consensus } = document.body.dataset;
    // A suspended server accepts the connection, and never answers.
    const reply = await fetch(`${location.pathname}?shown=${shown}&consensus=${consensus}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!reply.ok && reply.status !== 404) throw new Error(reply.statusText);
    if (reply.status !== 204) update(new DOMParser().parseFromString(await reply.text(), "text/html"));
    showPulse(reply.headers.get("X-Validator") ?? "waiting", reply.headers.get("X-Last-Step"));
  }

  async function follow() {
    try {
      if (!document.hidden) await poll();
    } catch (error) {
      console.warn(error);
      showPulse("not connected");
    }
    setTimeout(follow, POLL_MS);
  }

  if ("follows" in document.body.dataset) follow();
})();
