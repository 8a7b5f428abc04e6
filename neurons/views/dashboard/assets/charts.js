// Draws the charts from the data in #curves, and again at each "updated" event.
(() => {
  "use strict";
  const HEIGHT = 220;
  const LEAST_DRAG = 8; // pixels
  const DRAWN_AT_ONCE = 20; // pairs of charts; any more wait until they are scrolled to
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const readCurves = () => JSON.parse(document.getElementById("curves").textContent);
  let curves = readCurves();

  // The loss and the weight of some peers. It keeps what the reader has chosen, since a plot is made anew when they change.
  class ChartPair {
    zoom = null;
    hidden = new Set();
    plots = new Map();

    constructor(element) {
      this.element = element;
      this.peer = element.dataset.peer;
      this.unzoom = element.querySelector(".unzoom");
      this.unzoom.addEventListener("click", () => this.zoomTo(null));
    }

    get hotkeys() {
      if (this.peer) return [...new Set([this.peer, curves.first[0]])];
      return [...curves.first].sort((a, b) => curves.lines[a].uid - curves.lines[b].uid);
    }

    draw() {
      const lines = this.hotkeys.map((hotkey) => ({ hotkey, ...curves.lines[hotkey] }));
      const shape = JSON.stringify(lines.map((line) => [line.hotkey, line.label, line.colour, !line.interval]));
      for (const box of this.element.querySelectorAll("[data-chart]")) {
        const figure = box.dataset.chart;
        const interval = this.peer && figure === "loss" && lines[0].interval;
        const edge = (sign) => lines[0].loss.map((loss, at) => (loss === null ? null : loss + sign * interval[at]));
        const data = [curves.steps, ...lines.map((line) => line[figure]), ...(interval ? [edge(1), edge(-1)] : [])];
        if (shape === this.shape) {
          this.plots.get(box).setData(data);
          continue;
        }
        this.plots.get(box)?.destroy();
        const plot = new uPlot({ ...this.options(figure, lines, interval), width: box.clientWidth }, data, box);
        this.plots.set(box, plot);
        followGestures(plot, (range) => this.zoomTo(range));
      }
      this.shape = shape;
      // A restart, or the thinning of old steps, can take away those that were in view.
      const [low, high] = this.zoom ?? [];
      if (this.zoom && (high > curves.steps.at(-1) || !curves.steps.some((step) => low <= step && step <= high))) this.zoomTo(null);
    }

    zoomTo(range) {
      const [first, last] = [curves.steps[0], curves.steps.at(-1)];
      const [low, high] = range ? [Math.max(first, range[0]), Math.min(last, range[1])] : [first, last];
      if (range && !(high - low >= 1)) return;
      this.zoom = low === first && high === last ? null : [low, high];
      this.unzoom.hidden = !this.zoom;
      this.plots.forEach((plot) => plot.setData(plot.data));
    }

    options(figure, lines, banded) {
      const axis = { stroke: () => colour("faint"), grid: { stroke: () => colour("rule"), width: 1 }, ticks: { show: false } };
      // With the pointer away, the legend shows the latest values.
      const value = (digits) => (plot, at, series, index) =>
        (index == null ? plot.data[series].at(-1) : at)?.toFixed(digits) ?? "–";
      const edge = { class: "u-edge", width: 0, points: { show: false } };
      const remember = (_, series, { show }) => {
        if (show !== undefined) this.hidden[show ? "delete" : "add"](figure + lines[series - 1].hotkey);
      };
      return {
        height: HEIGHT,
        cursor: { drag: { x: false, y: false, setScale: false }, bind: { mousedown: () => null } },
        hooks: { setSeries: [remember] },
        scales: {
          x: { time: false, range: (_, low, high) => this.zoom ?? (low === high ? [low - 1, high + 1] : [low, high]) },
          y: figure === "weight" ? { range: (_, low, high) => [0, Math.min(1.02, high * 1.1) || 1] } : {},
        },
        axes: [{ ...axis, size: 30, incrs: [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) }, axis],
        series: [
          { label: "Step", value: value(0) },
          ...lines.map((line) => ({
            label: line.label,
            show: !this.hidden.has(figure + line.hotkey),
            stroke: () => colour(`colour-${line.colour}`),
            width: 2,
            value: value(3),
            points: { show: (plot) => plot.data[0].length < 3 },
          })),
          ...(banded ? [edge, edge] : []),
        ],
        bands: banded
          ? [{ series: [lines.length + 1, lines.length + 2], fill: () => `${colour(`colour-${lines[0].colour}`)}30` }]
          : [],
      };
    }
  }

  // uPlot's own zoom knows only the mouse. One pointer selects steps; two keep hold of the steps that they touched.
  function followGestures(plot, zoomTo) {
    const held = new Map();
    const left = (event) => event.clientX - plot.over.getBoundingClientRect().left;
    const select = (from, to) => plot.setSelect({ left: Math.min(from, to), width: Math.abs(to - from), top: 0, height: plot.over.clientHeight }, false);
    const release = () => {
      held.clear();
      select(0, 0);
    };
    plot.over.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      plot.over.setPointerCapture(event.pointerId);
      held.set(event.pointerId, { from: left(event), to: left(event), step: plot.posToVal(left(event), "x") });
    });
    plot.over.addEventListener("pointermove", (event) => {
      if (!held.has(event.pointerId)) return;
      held.get(event.pointerId).to = left(event);
      const [one, other] = held.values();
      if (!other) return select(one.from, one.to);
      select(0, 0);
      const stepsPerPixel = (other.step - one.step) / (other.to - one.to);
      zoomTo([0, plot.over.clientWidth].map((x) => one.step + (x - one.to) * stepsPerPixel));
    });
    plot.over.addEventListener("pointerup", () => {
      const { left: start, width } = plot.select;
      if (width >= LEAST_DRAG) zoomTo([start, start + width].map((x) => plot.posToVal(x, "x")));
      release();
    });
    plot.over.addEventListener("pointercancel", release);
    plot.over.addEventListener("dblclick", () => zoomTo(null));
  }

  const pairs = new Map([...document.querySelectorAll(".charts")].map((element) => [element, new ChartPair(element)]));
  const eachPlot = (action) => pairs.forEach((pair) => pair.plots.forEach(action));
  const sighted = new IntersectionObserver((entries) => {
    for (const entry of entries) if (entry.isIntersecting) pairs.get(entry.target).draw();
  });
  [...pairs.values()].forEach((pair, at) => (at < DRAWN_AT_ONCE ? pair.draw() : sighted.observe(pair.element)));

  document.addEventListener("updated", () => {
    curves = readCurves();
    pairs.forEach((pair) => pair.draw());
  });
  new ResizeObserver(() => eachPlot((plot, box) => plot.setSize({ width: box.clientWidth, height: HEIGHT }))).observe(document.querySelector("header"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => eachPlot((plot) => plot.redraw()));
})();
