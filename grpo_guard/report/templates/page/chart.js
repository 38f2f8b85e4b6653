// One chart, drawn by uPlot. Charts with the same `group` share their cursor.
//
// A spec has `key`, `title`, `series`, `range` and `scale`, and may have `smooth`, `marks`, `labelsMarks`, `broken`,
// `target`, `note`, `unit` (what the x axis counts), `height`, `onPick(step)` and `onZoom(range or null)`. `meansOnly`
// hides the faint lines, and `namesLines`, `hidesNames` and `hidesLegend` say how much of a legend there is.
const DRAG_PIXELS = 6; // a press that moves less is a click
const STEP_TICKS = Array.from({ length: 15 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const PALETTE_SIZE = 10;
const liveCharts = new Set();

const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const seriesColour = (index) => `series-${index % PALETTE_SIZE}`;

function chart(spec) {
  const node = el(`figure.chart${spec.wide ? ".wide" : ""}`, {
    "data-key": `${spec.group}:${spec.key}`,
    "data-chart": spec.key,
  });
  node.chartSpec = spec;
  return node;
}

// Call it after each patch of the page.
function drawCharts(isForced = false) {
  for (const drawn of liveCharts) {
    if (!drawn.node.isConnected) drawn.destroy();
  }
  for (const node of document.querySelectorAll("figure.chart")) {
    node.drawn ??= new Chart(node);
    node.drawn.update(node.chartSpec, isForced);
  }
}

class Chart {
  constructor(node) {
    this.node = node;
    this.caption = el("figcaption");
    this.legend = el("div.legend");
    this.note = el("p.chart-note");
    this.tip = el("div.tip", { hidden: true, role: "status" });
    this.area = el("div.plot", { tabindex: 0, role: "application", onkeydown: (event) => this.onKey(event) });
    this.area.addEventListener("blur", () => this.plot?.setCursor({ left: -10, top: -10 }));
    this.area.append(this.tip);
    node.append(this.caption, this.area, this.legend, this.note);
    this.resizing = new ResizeObserver(() => {
      if (this.plot && this.plot.width !== this.area.clientWidth)
        this.plot.setSize({ width: this.area.clientWidth, height: this.plot.height });
    });
    this.resizing.observe(this.area);
    liveCharts.add(this);
  }

  destroy() {
    this.plot?.destroy();
    this.resizing.disconnect();
    liveCharts.delete(this);
  }

  update(spec, isForced) {
    const old = this.spec;
    this.spec = spec;
    const isSame = old?.series === spec.series && String(old.range) === String(spec.range) && old.marks === spec.marks;
    if (isSame && !isForced) return;
    const [from, to] = spec.range;
    this.range = from < to ? [from, to] : [from - 1, to + 1];
    this.lines = spec.series.map((series, index) => {
      const points = pointsIn(series, this.range);
      const isSparse = series.dots || points.values.length < FEW_POINTS;
      const means = spec.smooth && !isSparse && points.values.length >= MANY_POINTS ? smoothed(points.values) : null;
      return { ...points, label: series.label, colour: series.colour ?? seriesColour(index), isSparse, means };
    });
    const inView = (line) => (column) =>
      (column ?? []).filter((_, index) => line.steps[index] >= from && line.steps[index] <= to);
    const columns = this.lines.flatMap((line) =>
      [line.values, line.lows, line.highs].map(line.steps.length <= 2 ? (all) => all ?? [] : inView(line)),
    );
    this.scale = scaleFor(spec.scale, [...columns, (spec.target ?? []).map(([, value]) => value)]);
    if (spec.labelsMarks && spec.marks.length) {
      const [low, high] = this.scale.range;
      this.scale.range = [low, high + 0.14 * (high - low)]; // room for two lanes of labels
    }
    this.draw(isForced);
    queueMicrotask(() => this.showKeyStep()); // after uPlot's own
    this.describe();
  }

  // For each line: its band's two edges, its values, and their moving mean.
  draw(isForced) {
    const placed = (column, line) =>
      line.steps.map((_, index) => (column?.[index] == null ? null : this.scale.place(column[index])));
    const tables = this.lines.map((line) => [
      line.steps,
      ...[line.highs, line.lows, line.values, line.means].map((column) => placed(column, line)),
    ]);
    const data = joined(tables);
    const shape = JSON.stringify(this.lines.map((line) => [line.colour, line.isSparse, !!line.means, !!line.lows]));
    if (shape === this.shape && !isForced) return this.plot.setData(data);
    this.shape = shape;
    this.plot?.destroy();
    this.area.style.height = `${this.spec.height ?? 160}px`; // uPlot sizes itself a moment later, which would move the page
    this.plot = new uPlot(this.options(), data, this.area);
    this.listen(this.plot.over);
  }

  options() {
    const hidden = { stroke: "transparent", points: { show: false } };
    const series = this.lines.flatMap((line) => {
      const colour = themeColour(line.colour);
      const points = {
        show: true,
        size: line.isSparse ? 5 : 3,
        width: 0,
        fill: colour,
        filter: line.isSparse ? null : lonePoints,
      };
      const values = {
        stroke: line.means ? `${colour}${this.spec.meansOnly ? "00" : "40"}` : colour,
        width: line.means ? 1 : 1.4,
        points,
      };
      return [hidden, hidden, values, { stroke: colour, width: 1.8, points: { show: false } }];
    });
    const bands = this.lines.flatMap((line, index) =>
      line.lows ? [{ series: [4 * index + 1, 4 * index + 2], fill: `${themeColour(line.colour)}26` }] : [],
    );
    const axis = {
      stroke: themeColour("quiet"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      ticks: { show: false },
    };
    return {
      width: this.area.clientWidth,
      height: this.spec.height ?? 160,
      pxAlign: false,
      padding: [8, this.range[1] < 10000 ? 18 : 30, 0, 0],
      series: [{}, ...series],
      bands,
      legend: { show: false },
      focus: { alpha: 0.12 },
      scales: { x: { time: false, range: () => this.range }, y: { range: () => this.scale.range } },
      axes: [
        {
          ...axis,
          size: 24,
          space: 80,
          incrs: STEP_TICKS,
          grid: { show: false },
          values: (_, ticks) => ticks.map((tick) => (tick < 0 ? "" : whole(tick))),
        },
        {
          ...axis,
          size: 58,
          space: 24,
          grid: { stroke: themeColour("line"), width: 1 },
          splits: (_plot, _axis, low, high, increment) => this.scale.ticks ?? evenTicks(low, high, increment),
          values: (_, ticks) => ticks.map(this.scale.label),
        },
      ],
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: false, y: false },
        sync: { key: this.spec.group, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        bind: { mousedown: () => null, mouseup: () => null, click: () => null, dblclick: () => null },
      },
      hooks: { draw: [(plot) => drawMarks(plot, this.spec, this.scale)], setCursor: [(plot) => this.onCursor(plot)] },
    };
  }

  listen(over) {
    const offset = (event) => clamp(event.clientX - over.getBoundingClientRect().left, 0, over.clientWidth);
    const select = (left, width) => this.plot.setSelect({ left, width, top: 0, height: over.clientHeight }, false);
    let pressedAt = null;
    over.classList.toggle("clickable", !!this.spec.onPick);
    over.onpointerdown = (event) => {
      if (event.button) return;
      pressedAt = offset(event);
      over.setPointerCapture(event.pointerId);
    };
    over.onpointermove = (event) => {
      if (pressedAt != null && this.spec.onZoom)
        select(Math.min(pressedAt, offset(event)), Math.abs(offset(event) - pressedAt));
    };
    over.onpointercancel = () => {
      pressedAt = null;
      select(0, 0);
    };
    over.onpointerup = (event) => {
      if (pressedAt == null) return;
      const ends = [pressedAt, offset(event)].sort((one, other) => one - other);
      const [from, to] = ends.map((end) => this.plot.posToVal(end, "x"));
      const step = this.nearestStep(this.plot.posToVal(pressedAt, "x"));
      over.onpointercancel();
      if (ends[1] - ends[0] < DRAG_PIXELS) this.spec.onPick?.(step);
      else this.spec.onZoom?.([Math.floor(from), Math.ceil(to)]);
    };
  }

  nearestStep(step) {
    const steps = this.lines.map((line) => line.steps[nearestIndex(line.steps, step)]).filter(isNumber);
    return Math.round(
      steps.length ? steps.sort((one, other) => Math.abs(one - step) - Math.abs(other - step))[0] : step,
    );
  }

  onKey(event) {
    const [from, to] = this.range;
    const steps = this.plot.data[0].filter((step) => step >= from && step <= to && Number.isInteger(step));
    if (!steps.length || event.ctrlKey || event.metaKey || event.altKey) return;
    const index = this.keyStep == null ? steps.length - 1 : nearestIndex(steps, this.keyStep);
    const stride = event.shiftKey ? Math.ceil(steps.length / 20) : +(this.keyStep != null);
    const moved = { ArrowLeft: index - stride, ArrowRight: index + stride, Home: 0, End: steps.length - 1 }[event.key];
    const reach = { "+": (to - from) / 4, "=": (to - from) / 4, "-": to - from }[event.key];
    if (moved != null) {
      this.keyStep = steps[clamp(moved, 0, steps.length - 1)];
      this.showKeyStep();
    } else if (event.key === "Enter") this.spec.onPick?.(steps[index]);
    else if (reach) this.spec.onZoom?.([Math.floor(steps[index] - reach), Math.ceil(steps[index] + reach)]);
    else if (event.key === "0") this.spec.onZoom?.(null);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  // The step that the keyboard is at stays, through a zoom or new data.
  showKeyStep() {
    if (this.keyStep == null || this.area !== document.activeElement) return;
    this.plot.setCursor({ left: this.plot.valToPos(clamp(this.keyStep, ...this.range), "x"), top: 10 }, true, true);
  }

  onCursor(plot) {
    const left = plot.cursor.left;
    this.cursorStep = left >= 0 ? this.nearestStep(plot.posToVal(left, "x")) : null;
    this.describe();
    const reach = (4 * (this.range[1] - this.range[0])) / plot.over.clientWidth;
    const near = (this.spec.marks ?? []).filter(
      (mark) => Math.abs(Math.max(mark.step, this.range[0]) - this.cursorStep) <= reach,
    );
    this.tip.hidden = left < 0 || !(this.area.matches(":hover") || this.area === document.activeElement);
    if (this.tip.hidden) return;
    const marks = near
      .slice(0, 4)
      .map((mark) => el(`div.mark-text.${mark.kind}`, `${mark.label}, step ${whole(mark.step)}`));
    patch(this.tip, [el("b", `${this.spec.unit ?? "step"} ${whole(this.cursorStep)}`), ...marks]);
    const isOnTheRight = left > plot.over.clientWidth / 2;
    this.tip.style.left = `${left + plot.over.offsetLeft + (isOnTheRight ? -8 - this.tip.offsetWidth : 8)}px`;
  }

  // The title and the legend, with each line's value under the cursor, or else its last.
  describe() {
    const show = ["share", "rate"].includes(this.spec.scale) ? percent : number;
    const valueOf = (line) => {
      const step = this.cursorStep ?? line.steps.findLast((each) => each <= this.range[1]);
      const index = nearestIndex(line.steps, step);
      const isOutside = this.cursorStep != null && (step < line.steps[0] || step > line.steps.at(-1));
      const value = index < 0 || isOutside ? null : line.values[index];
      return value == null && this.spec.broken?.includes(line.steps[index]) && !isOutside ? "not finite" : show(value);
    };
    const isAlone = this.lines.length === 1 && !this.spec.namesLines;
    const scaleNote = this.scale.isLog && el("span.quiet", "log scale");
    patch(
      this.caption,
      [el("h3", this.spec.title), scaleNote, isAlone && el("span.value", valueOf(this.lines[0]))].filter(Boolean),
    );
    // Pointing at a name fades the other lines, as a sweep has more runs than there are hues.
    const single = (line) =>
      this.plot.setSeries(line && 4 * this.lines.indexOf(line) + (line.means ? 4 : 3), { focus: true });
    const entry = (line) =>
      el(
        "span",
        { title: line.label, onmouseenter: () => single(line), onmouseleave: () => single(null) },
        el("i.swatch", { style: `background: var(--${line.colour})` }),
        !this.spec.hidesNames && el("span.name", line.label),
        el("b", valueOf(line)),
      );
    patch(this.legend, isAlone || this.spec.hidesLegend ? [] : this.lines.map(entry));
    this.note.textContent = this.spec.note ?? "";
    const keys = this.spec.onPick ? " Arrow keys move, Enter opens the step, plus and minus zoom." : "";
    this.area.setAttribute("aria-label", `Chart of ${this.spec.title}.${keys}`);
  }
}

// Lines nearly always share their steps, and uPlot's join is slow on a long run.
function joined(tables) {
  const steps = tables[0]?.[0] ?? [];
  const isShared = tables.every(
    ([own]) => own.length === steps.length && own.every((step, index) => step === steps[index]),
  );
  return isShared ? [steps, ...tables.flatMap((table) => table.slice(1))] : uPlot.join(tables);
}

function nearestIndex(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return high < 0 || steps[high] - step < step - steps[low] ? high : low;
}

function evenTicks(low, high, increment) {
  const usable = increment > 0 && (high - low) / increment < 20 ? increment : 10 ** Math.floor(Math.log10(high - low));
  const first = Math.ceil(low / usable);
  return Array.from({ length: Math.floor(high / usable) - first + 1 }, (_, index) => (first + index) * usable);
}

// A value between two gaps has no line to show it.
function lonePoints(plot, seriesIndex) {
  const known = [];
  plot.data[seriesIndex].forEach((value, index) => value !== undefined && known.push([index, value]));
  return known
    .filter(([, value], at) => value != null && known[at - 1]?.[1] == null && known[at + 1]?.[1] == null)
    .map(([index]) => index);
}
