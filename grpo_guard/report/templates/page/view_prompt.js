// One prompt through the run: its reward, and its best and worst answers.

async function promptView({ params }, run) {
  const { count, outlines, groups } = await cached("prompt", { run: run.id, prompt: params.prompt ?? "" }, run.version);
  if (!count) return { title: "Prompt", body: [emptyState("No such prompt", "This run has no group with it.")] };
  const series = remembered("prompt rewards", [outlines], () => [promptRewards(outlines)]);
  const onPick = (step) => {
    const outline = outlines.find((each) => each.step === step) ?? outlines[0];
    go(groupLink(outline, { group: outline.position }));
  };
  const range = [Math.min(run.firstStep, outlines[0].step), run.lastStep];
  const note = "The mean of its group, within the lowest and the highest.";
  const curve = chart({
    key: "prompt",
    group: "prompt",
    title: "Reward on this prompt",
    series,
    range,
    marks: run.marks,
    labelsMarks: true,
    note,
    wide: true,
    height: 190,
    onPick,
  });
  const scale = rewardRange(outlines);
  const tied = outlines.filter((outline) => outline.tied).length;
  const body = [
    el(
      "div.heading",
      el("h1", { tabindex: -1 }, "One prompt through the run"),
      el("span.quiet", `${countOf(count, "group")}${outlines.length === count ? `, ${whole(tied)} tied` : ""}`),
    ),
    promptCard(
      groups.findLast((group) => group.prompt) ?? groups[0],
      el("a", { href: linkTo("rollouts", { prompt: params.prompt, order: "old" }) }, "All its rollouts →"),
    ),
    el("div.charts", curve),
    el(
      "div.toolbar",
      el("h2", "Its best and worst answers"),
      groups.length < count && el("span.quiet.grow", `Of ${groups.length} groups, evenly spread.`),
    ),
    el(
      "div.timeline",
      groups.map((group) => promptMoment(group, scale)),
    ),
  ];
  return { title: "Prompt", body };
}

function promptRewards(outlines) {
  const byStep = new Map();
  for (const { step, rewards } of outlines)
    byStep.set(step, [...(byStep.get(step) ?? []), ...rewards.filter(isNumber)]);
  const column = (sumUp) => [...byStep.values()].map((rewards) => (rewards.length ? sumUp(rewards) : null));
  return {
    label: "reward",
    dots: true,
    steps: [...byStep.keys()],
    values: column(meanOf),
    lows: column((all) => Math.min(...all)),
    highs: column((all) => Math.max(...all)),
  };
}

function promptMoment(group, scale) {
  const scored = group.rollouts
    .filter((rollout) => isNumber(rollout.reward))
    .sort((one, other) => other.reward - one.reward);
  const ends =
    group.tied || scored.length < 2
      ? [["tied at", scored[0] ?? group.rollouts[0]]]
      : [
          ["best", scored[0]],
          ["worst", scored.at(-1)],
        ];
  const answer = ([word, rollout]) =>
    el(
      "div",
      el("small", `${group.tied || ends.length > 1 ? word : "reward"} `, el("b", number(rollout.reward))),
      el("div.text", rollout.completion ? textParts(rollout.completion) : el("p.quiet", "Its text is not here.")),
    );
  return el(
    "article.card.moment",
    { "data-key": `${group.split} ${group.round} ${group.position}`, "data-item": true },
    el(
      "div.moment-step",
      el("a", { href: groupLink(group, { group: group.position }), "data-open": true }, `Step ${whole(group.step)}`),
      rewardDots(
        group.rollouts.map((rollout) => rollout.reward),
        scale,
      ),
      group.split === "eval" && badge("evaluation", "info"),
    ),
    ends.map(answer),
  );
}
