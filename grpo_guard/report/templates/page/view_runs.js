// All the runs, and the chosen ones overlaid.
const RUN_ORDERS = {
  "": () => 0,
  name: (one, other) => one.name.localeCompare(other.name, "en", { numeric: true }),
  verdict: (one, other) => VERDICT_ORDER.indexOf(one.verdict) - VERDICT_ORDER.indexOf(other.verdict),
  reward: (one, other) => (other.reward ?? -1e300) - (one.reward ?? -1e300),
};
const MAX_RUN_COLUMNS = 4;
const VERDICT_ORDER = ["hacked", "diverged", "wasted", "unclear", "healthy", undefined];

async function runsView({ params, picks }) {
  const listing = await source.runs({});
  const words = (params.filter ?? "").toLowerCase().split(/\s+/);
  const isWanted = (run) =>
    words.every((word) =>
      [run.name, run.id, run.verdict, run.status, run.cause].join(" ").toLowerCase().includes(word),
    );
  const runs = listing.runs.filter(isWanted).sort(RUN_ORDERS[params.order] ?? RUN_ORDERS[""]);
  const live = listing.runs.filter((run) => run.isLive).length;
  const leftOut =
    listing.leftOut.length > 0 &&
    el(
      "details.fold",
      el("summary", `Left out: ${listing.leftOut.length}`),
      el(
        "ul",
        listing.leftOut.map((why) => el("li", why)),
      ),
    );
  const heading = el(
    "div.heading",
    el("h1", { tabindex: -1 }, "Runs"),
    el("span.quiet", `${countOf(listing.runs.length, "run")}${live ? `, ${live} live` : ""} in ${listing.path}`),
    listing.isReading && el("i.spinner"),
  );
  if (!listing.runs.length) {
    const how = "A run appears here as soon as it starts. Train with guard(trainer), or try grpo-guard demo.";
    return {
      title: "Runs",
      isPending: listing.isReading,
      body: [heading, !listing.isReading && emptyState("No run yet", how), leftOut],
    };
  }
  const pickable = runs.filter((run) => run.verdict).map((run) => run.id);
  const hasAll = pickable.length > 0 && pickable.every((id) => picks.includes(id));
  const toolbar = el(
    "div.toolbar",
    textField("filter", "Filter by name, verdict or cause", { className: "grow" }),
    choiceField("order", "Order", {
      "": "Newest first",
      name: "By name",
      verdict: "Worst verdict first",
      reward: "Highest reward first",
    }),
  );
  const pickAll = el("input", {
    type: "checkbox",
    id: "pick-all",
    "aria-label": "Choose all",
    checked: hasAll,
    onchange: () => go(linkWith({ pick: hasAll ? [] : pickable }), "adjust"),
  });
  const header = el(
    "div.run-row.header",
    el("label.pick", pickAll),
    ["Run", "Verdict and cause", "Progress", "Reward, and lately"].map((name) => el("span", name)),
  );
  const chosen =
    picks.length > 0 &&
    el(
      "div.chosen",
      el("span", `${countOf(picks.length, "run")} chosen`),
      el("button", { type: "button", onclick: () => go(linkWith({ pick: [] }), "adjust") }, "Clear"),
      el("a.button.primary", { id: "compare", href: address("compare", { pick: picks }) }, "Compare"),
    );
  const list = el(
    "div.card.runs",
    header,
    runs.map((run) => runRow(run, picks, listing.now)),
    !runs.length && el("p.empty", "No run passes this filter."),
  );
  return { title: "Runs", isPending: listing.isReading, body: [heading, toolbar, list, leftOut, chosen] };
}

function runRow(run, picks, now) {
  const isPicked = picks.includes(run.id);
  const toggle = () => {
    const others = currentRoute().picks.filter((id) => id !== run.id);
    go(linkWith({ pick: others.length < currentRoute().picks.length ? others : [...others, run.id] }), "adjust");
  };
  const box = el("input", {
    type: "checkbox",
    "aria-label": `Compare ${run.name}`,
    checked: isPicked,
    disabled: !run.verdict,
    onchange: toggle,
  });
  const facts = [run.name !== run.id && run.id, run.kind, run.started && `started ${ago(now - run.started)}`]
    .filter(Boolean)
    .join(" · ");
  const verdict = run.verdict
    ? verdictBadge(run.verdict)
    : badge(run.error ? "unreadable" : "reading…", run.error ? "critical" : "");
  return el(
    `div.run-row${isPicked ? ".picked" : ""}`,
    { "data-key": run.id, "data-item": true },
    el("label.pick", box),
    el(
      "div.run-name",
      el("a", { href: address("run", { run: run.id }), "data-open": true }, run.name),
      el("small", facts),
    ),
    el("div.run-cause", verdict, el("small", { title: run.cause }, run.error ?? run.cause ?? "")),
    el("div.run-progress", run.verdict && progressOf(run)),
    el(
      "div.run-reward",
      run.verdict && [
        sparkline(run.rewards, [0, Math.max(run.plannedSteps ?? 0, run.step)]),
        el("b", number(run.reward)),
      ],
    ),
  );
}

function progressOf(run) {
  const steps = `${whole(run.step)}${run.plannedSteps ? ` / ${whole(run.plannedSteps)}` : ""}`;
  const status = el(`span.status${run.isLive ? ".live" : ""}`, run.status);
  return el(
    "span.progress",
    el("span.progress-text", el("span", `step ${steps}`), status),
    run.plannedSteps ? progressBar(run.step / run.plannedSteps) : null,
  );
}

async function compareView({ params, picks }) {
  const listing = await source.runs({});
  const runs = picks.map((id) => listing.runs.find((run) => run.id === id)).filter((run) => run && !run.error);
  const crumb = [el("a", { href: address("", { pick: picks }) }, "Runs"), el("span", "Compare")];
  if (!runs.length)
    return { title: "Compare", crumb, body: [emptyState("No run is chosen", "Tick some in the list of runs.")] };
  const extent = [0, Math.max(...runs.map((run) => run.step ?? 0), 1)];
  const range = chosenRange(extent);
  const points = Math.max(Math.round(3000 / runs.length), 150);
  const versions = runs.map((run) => run.version);
  const [compared, ...answers] = await Promise.all([
    cached("settings", { pick: runs.map((run) => run.id) }, versions),
    ...runs.map((run) =>
      cached("charts", { run: run.id, from: params.from && range[0], to: params.to && range[1], points }, run.version),
    ),
  ]);
  const charts = remembered("overlay", answers, () => overlaid(runs, answers));
  const common = { group: "compare", range, namesLines: true, onZoom: (zoom) => zoomTo(zoom, extent) };
  const figures = charts.map((spec, index) =>
    chart({
      ...spec,
      ...common,
      hidesNames: index > 0,
      hidesLegend: index > 0 && runs.length > PALETTE_SIZE,
      wide: index === 0,
      height: index ? 160 : 260,
    }),
  );
  const isPending = answers.some((answer) => answer.isPartial);
  const heading = el(
    "div.toolbar",
    el("h1.grow", { tabindex: -1 }, `Comparing ${countOf(runs.length, "run")}`),
    isPending && waiting("Still reading…"),
    rangeFields(extent),
  );
  const hint = el("p.quiet", "Drag to zoom. A noisy curve of many steps is drawn as its moving mean.");
  return {
    title: "Compare",
    crumb,
    isPending,
    body: [
      heading,
      el("div.charts", figures.slice(0, 1)),
      comparisonTable(runs, compared),
      el("div.charts", figures.slice(1)),
      hint,
    ],
  };
}

// A chart for each line that any of the runs has, with a line for each run.
function overlaid(runs, answers) {
  const charts = new Map();
  answers.forEach((answer, position) => {
    for (const { scale, smooth, series } of answer.charts) {
      for (const line of series) {
        if (!charts.has(line.key))
          charts.set(line.key, {
            key: line.key,
            title: line.title,
            scale,
            smooth,
            series: [],
            meansOnly: runs.length > 2,
          });
        charts.get(line.key).series.push({
          ...line,
          lows: null,
          highs: null,
          label: runs[position].name,
          colour: seriesColour(position),
        });
      }
    }
  });
  const rank = ({ key }) =>
    key === "reward"
      ? 0
      : /^(eval|scores|held_out|checks)/.test(key)
        ? 1
        : key === "kl"
          ? 2
          : key.startsWith("rewards/")
            ? 4
            : 3;
  return [...charts.values()].sort((one, other) => rank(one) - rank(other));
}

// A few runs get a column each, and many a row.
function comparisonTable(runs, { settings, without }) {
  const name = (run, position) => [
    el("i.swatch", { style: `background: var(--${seriesColour(position)})` }),
    el("a", { href: address("run", { run: run.id }) }, run.name),
  ];
  const facts = [
    ["", "Run", runs.map(name)],
    ["", "Verdict", runs.map((run) => el("span", { title: run.cause }, run.verdict && verdictBadge(run.verdict)))],
    ["", "Step", runs.map((run) => whole(run.step ?? 0))],
    ["", "Reward lately", runs.map((run) => number(run.reward))],
    ...settings.map((setting) => ["setting", setting.name, setting.values]),
  ];
  const isFew = runs.length <= MAX_RUN_COLUMNS;
  const rows = isFew
    ? facts.map(([kind, title, cells]) =>
        el(
          "tr",
          el(`td.quiet.${kind}`, title),
          cells.map((cell) => el(`td.${kind}`, cell)),
        ),
      )
    : [
        el(
          "tr",
          facts.map(([kind, title]) => el(`th.${kind}`, title)),
        ),
        runs.map((_, position) =>
          el(
            "tr",
            facts.map(([kind, , cells]) => el(`td.${kind || "nowrap"}`, cells[position])),
          ),
        ),
      ];
  const lacking = runs.filter((run) => without.includes(run.id)).map((run) => run.name);
  const note = el(
    "p.quiet",
    settings.length
      ? `${countOf(settings.length, "setting")} ${settings.length > 1 ? "differ" : "differs"}.`
      : "No stored setting differs.",
    lacking.length > 0 && ` No settings are stored with ${lacking.join(", ")}.`,
  );
  return el(
    "section.card",
    { id: "settings" },
    el("div.scroll", { tabindex: 0 }, el(isFew ? "table.few" : "table", rows)),
    note,
  );
}
