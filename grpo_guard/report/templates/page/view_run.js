// A run's overview: the verdict, the linked charts, and the details. Also the view of a plug-in's section.
const MAX_EVENTS = 12;

async function overviewView(route, run) {
  const extent = [run.firstStep, run.lastStep];
  const range = chosenRange(extent);
  const answer = await cached(
    "charts",
    { run: run.id, from: route.params.from && range[0], to: route.params.to && range[1] },
    run.version,
  );
  const common = {
    ...{
      group: "run",
      range,
      marks: run.marks,
      startsAtFirst: range[0] === extent[0],
      onZoom: (zoom) => zoomTo(zoom, extent),
    },
    onPick: run.hasRollouts ? (step) => go(linkTo("group", { step })) : null,
  };
  const figures = answer.charts.map((spec, index) =>
    chart({ ...spec, ...common, wide: !index, labelsMarks: !index, height: index ? 150 : 240 }),
  );
  const hints = [
    "Drag to zoom.",
    run.hasRollouts && "Click for a step's groups.",
    "Bold lines over faint ones are moving means.",
    answer.note,
  ];
  const trends = figures.length
    ? [
        el("div.toolbar", el("h2", "Curves"), answer.isPartial && waiting("Reading the rest…"), rangeFields(extent)),
        eventList(run, extent),
        el("div.charts", figures),
        el("p.quiet", { id: "hint" }, hints.filter(Boolean).join(" ")),
      ]
    : emptyState("No steps yet", "The curves begin with the first step.");
  return {
    body: [
      rendered("div.head", run.head),
      el("section", { id: "curves" }, trends),
      rendered("div.details", run.details),
    ],
  };
}

// The marks in words, each as a link. Those of one kind, such as many vetoes, are one entry.
function eventList(run, extent) {
  const byLabel = new Map();
  for (const mark of run.marks) byLabel.set(mark.label, [...(byLabel.get(mark.label) ?? []), mark]);
  const events = [...byLabel.values()].sort((one, other) => one[0].step - other[0].step);
  const entry = ([mark, ...more]) => {
    const step = Math.max(mark.step, extent[0]);
    const href = run.hasRollouts
      ? linkTo("group", { step })
      : linkWith({ from: step - 20, to: step + 20, at: "curves" });
    return el(
      `a.event.${mark.kind}`,
      { href },
      el("i"),
      mark.label,
      el(
        "span.quiet",
        `${mark.step ? `step ${whole(mark.step)}` : "from the start"}${more.length ? ` and ${more.length} more` : ""}`,
      ),
    );
  };
  if (!events.length) return null;
  const rest =
    events.length > MAX_EVENTS &&
    el(
      "details",
      el("summary", `${events.length - MAX_EVENTS} more`),
      el("div.events", events.slice(MAX_EVENTS).map(entry)),
    );
  return el(
    "nav.events",
    { "aria-label": "Findings, actions and commands" },
    events.slice(0, MAX_EVENTS).map(entry),
    rest,
  );
}

async function sectionView(route, run) {
  const position = run.sections.findIndex((section) => section.view === route.view);
  const section = await cached("section", { run: run.id, section: position }, run.version);
  const figure = (plot) =>
    chart({
      ...plot,
      group: plot.key,
      scale: "amount",
      namesLines: true,
      onPick: plot.unit === "round" && run.hasRollouts ? (round) => go(linkTo("group", { round })) : null,
    });
  const panels = section.panels.map((panel) =>
    el("section", el("h2", panel.title), el("div.charts.few", panel.plots.map(figure)), el("p.quiet", panel.note)),
  );
  const page = rendered("div.details", section.html);
  page.querySelector(".panels").append(...panels);
  return { title: run.sections[position].title, body: [page] };
}
