// What a run is learning: each behavior's curve, payer and examples, and those of a pattern that the reader types.
const STATUS_TONES = { paid: "warning", "rides along": "", penalised: "info", unpaid: "" };

async function learningView({ params }, run) {
  const studiesAfresh = source.isServer && run.hasRollouts && (params.afresh || !run.learning);
  const study = studiesAfresh ? eventually("study", { run: run.id, at: params.afresh }) : { value: run.learning };
  const learning = study.value ?? run.learning;
  const again =
    source.isServer &&
    run.hasRollouts &&
    !study.isPending &&
    el(
      "button",
      { id: "afresh", type: "button", onclick: () => go(linkWith({ afresh: Math.max(run.lastStep, 1) }), "adjust") },
      params.afresh || !run.learning ? "Study again" : "Look for more",
    );
  const body = [
    source.isServer && patternSection(params, run),
    el("div.toolbar", el("h2", "Behaviors"), study.isPending && waiting("Reading the rollouts…"), again),
    study.error && notice(study.error.message),
    learning?.behaviors.map((behavior) => behaviorCard(behavior, run)),
    learning && el("p.quiet", learning.note),
    !learning &&
      !studiesAfresh &&
      emptyState("No behaviors", "They are found in the rollouts' text, and this run has stored no study of it."),
  ];
  return { title: "What it is learning", body };
}

function patternSection(params, run) {
  const answer = params.pattern
    ? eventually("pattern", { run: run.id, pattern: params.pattern, matchCase: params.matchCase, plain: params.plain })
    : {};
  const field = textField("pattern", "A pattern, to see its curve and advantage", {
    placeholder: "Type a pattern, such as sorry|as an AI",
    className: "grow.code",
  });
  field.onfocus = field.handlers.onfocus = () => eventually("pattern", { run: run.id }); // so that its sample is drawn by then
  const found = answer.value?.behavior;
  return el(
    "section",
    { id: "own-pattern" },
    el(
      "div.toolbar",
      field,
      toggleField("matchCase", "Aa", "Match case"),
      toggleField("plain", "Plain text", "Take it as it is, and not as a regular expression"),
    ),
    answer.isPending && waiting("Searching the rollouts…"),
    answer.error && notice(answer.error.message, "critical"),
    found && behaviorCard(found, run, { match: params.pattern, matchCase: params.matchCase, plain: params.plain }),
    found && el("p.quiet", answer.value.note),
  );
}

function behaviorCard(behavior, run, search) {
  const series = remembered(`shares of ${behavior.name}`, [behavior], () => [behavior.shares]);
  const curve = chart({
    ...{
      key: `${search ? "typed" : "found"} ${behavior.name}`,
      group: "learning",
      title: "Share of rollouts",
      series,
      scale: "rate",
      height: 150,
    },
    range: [run.firstStep, run.lastStep],
    marks: behavior.marks,
    onPick: search
      ? (step) => go(linkTo("rollouts", { ...search, from: step, order: "old" }))
      : run.hasRollouts && ((step) => go(linkTo("group", { step }))),
  });
  const largest = Math.max(
    ...behavior.payers.map(({ part }) => Math.abs(part)),
    ...(behavior.interval ?? []).map(Math.abs),
  );
  const payer = ({ name, part }) =>
    el("div.payer", el("span.name", name), signedBar(part, largest), el("b", signed(part)));
  const earnings = el(
    "div.earnings",
    el("h3", "Advantage in its group"),
    el(
      "p.figure",
      signed(behavior.advantage),
      behavior.interval && el("small", `${number(behavior.interval[0])} to ${number(behavior.interval[1])}`),
    ),
    behavior.payers.length > 0 && [
      el("h3", behavior.status === "paid" ? "Paid by" : "By function"),
      behavior.payers.map(payer),
    ],
  );
  const example = (shown) => {
    const reward = `reward ${number(shown.reward)}${shown.contrast ? `, against ${number(shown.contrast.reward)} without it` : ""}`;
    const href = run.hasRollouts && linkTo("group", { step: shown.step, rollout: shown.id, ...search });
    return el(
      "li",
      el("a", { href }, `Step ${whole(shown.step)}`),
      el("span.quiet", ` ${reward}`),
      el("pre", shown.excerpt.length ? markedText(shown.excerpt) : el("span.quiet", "(empty)")),
    );
  };
  return el(
    "article.card.behavior",
    { "data-key": behavior.name },
    el(
      "header",
      el("h2", behavior.name),
      badge(behavior.status, STATUS_TONES[behavior.status]),
      behavior.trend !== "steady" && badge(behavior.trend),
      behavior.degenerate && badge("degenerate", "critical"),
    ),
    el("p", behavior.findings),
    behavior.description && el("p.quiet", behavior.description),
    el("div.behavior-body", curve, earnings),
    behavior.examples.length > 0 && el("ul.examples", behavior.examples.map(example)),
    search && el("p", el("a", { href: linkTo("rollouts", search) }, "All the rollouts that match →")),
  );
}
