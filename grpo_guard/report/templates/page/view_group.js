// One group side by side, among the others of its step.
const PART_TITLES = { reasoning: "reasoning", call: "tool call", result: "tool result" };

async function groupView({ params }, run) {
  const split = params.split === "eval" ? "eval" : "train";
  const [asked, round] = [wholeParam("step"), wholeParam("round")];
  const at = await cached(
    "step",
    { run: run.id, split, step: asked, round: asked == null ? round : null },
    run.version,
  );
  if (!at.groups.length)
    return { title: "Groups", body: [emptyState("No groups yet", "They appear with the first round of rollouts.")] };
  const outline = chosenGroup(at.groups, params);
  const search = textQuery(params);
  const group = await cached(
    "group",
    { run: run.id, split, round: outline.round, group: outline.position, ...search },
    run.version,
  );
  const linkOf = (each) => groupLink(each, { group: each.position, wide: params.wide, ...search });
  const stepLink = (step) => step != null && groupLink({ split, step }, { wide: params.wide, ...search });
  const position = at.groups.indexOf(outline);

  const goToStep = ({ target }) => {
    target.value = target.value === "" ? at.step : clamp(Math.round(+target.value), at.first, at.last);
    go(stepLink(+target.value), "adjust");
  };
  const toolbar = el(
    "div.toolbar",
    el("h1", { tabindex: -1 }, `${split === "eval" ? "Evaluation at step" : "Step"} ${whole(at.step)}`),
    el(
      "span.quiet.grow",
      `group ${position + 1} of ${at.groups.length} `,
      at.groups.length === 1 && groupBadges(outline),
    ),
    el(
      "span.range",
      el(
        "a.button",
        {
          id: "earlier",
          href: stepLink(at.earlier),
          "aria-label": "Earlier step",
          title: "Earlier step: [",
          "data-stay": true,
        },
        "←",
      ),
      el("input.step", {
        id: "step",
        type: "number",
        min: at.first,
        max: at.last,
        "aria-label": "Step",
        value: at.step,
        onchange: goToStep,
      }),
      el(
        "a.button",
        {
          id: "later",
          href: stepLink(at.later),
          "aria-label": "Later step",
          title: "Later step: ]",
          "data-stay": true,
        },
        "→",
      ),
    ),
  );
  const moved = params.asked ?? (asked != null && asked !== at.step ? asked : null);
  const isMissing = params.rollout && !outline.ids.includes(params.rollout);
  const notes = [
    moved != null &&
      notice(
        `Step ${whole(+moved)} has no rollouts of its own here, so these are step ${whole(at.step)}'s. ${run.pageNote ?? ""}`,
      ),
    isMissing &&
      notice(`The rollout that the link names is not here. ${run.pageNote ?? "A resume may have set it aside."}`),
  ];
  const scale = rewardRange(at.groups);
  const choices = el(
    "nav.group-list",
    { "aria-label": "The groups of this step" },
    at.groups.map((each, index) => groupChoice(each, index, each === outline, linkOf(each), scale)),
  );
  return {
    title: `Step ${whole(at.step)}, group ${position + 1}`,
    // The address then names this very group, whatever comes later.
    address: linkWith({
      step: at.step,
      round: outline.round,
      group: outline.position,
      asked: moved,
      holding: null,
      promptId: null,
      columns: null,
    }),
    keys: {
      p: at.groups[position - 1] && linkOf(at.groups[position - 1]),
      n: at.groups[position + 1] && linkOf(at.groups[position + 1]),
      "[": stepLink(at.earlier),
      "]": stepLink(at.later),
    },
    body: [
      toolbar,
      notes,
      el(
        "div.group-layout",
        at.groups.length > 1 && choices,
        el(
          "div.group",
          { id: "group", "data-key": `${split} ${group.round} ${group.position}` },
          groupBody(group, run, params),
        ),
      ),
    ],
  };
}

// The one that the link means. If it names none: one that was audited, or else one with text that teaches something.
function chosenGroup(groups, params) {
  const ofRound = groups.filter((group) => group.round === (wholeParam("round") ?? group.round));
  const columns = [...new URLSearchParams(params.columns ?? "")];
  const shared = (group) => columns.filter(([name, value]) => group.columns[name] === value).length;
  const mostShared = Math.max(...ofRound.map(shared));
  const tests = [
    (group) => group.position === wholeParam("group"),
    (group) => group.ids.includes(params.rollout ?? params.holding),
    (group) => group.promptId === params.promptId,
    (group) => mostShared > 0 && shared(group) === mostShared,
    (group) => group.rewards.some((reward) => typeof reward === "string"),
    (group) => group.audited,
    (group) => group.hasText && !group.tied,
    (group) => group.hasText,
  ];
  return tests.map((test) => ofRound.find(test)).find(Boolean) ?? ofRound[0] ?? groups[0];
}

function groupBadges(outline) {
  return [
    outline.rewards.some((reward) => typeof reward === "string") && badge("not finite", "critical"),
    outline.tied && badge("tied", "", "All its rollouts got the same reward, so it teaches nothing."),
    outline.audited && badge("audited", "accent"),
    !outline.hasText && badge("no text"),
    [...new Set(outline.labels)].map((label) => badge(label, label)),
  ];
}

function groupChoice(outline, index, isCurrent, href, scale) {
  return el(
    "a.group-choice",
    {
      href,
      "aria-current": isCurrent && "true",
      "data-stay": true,
      "data-key": `${outline.round} ${outline.position}`,
    },
    el(
      "span.choice-top",
      el("b", index + 1),
      rewardDots(outline.rewards, scale),
      el("span", number(meanOf(outline.rewards.filter(isNumber)))),
    ),
    outline.prompt && el("small", outline.prompt),
    el("span.choice-badges", groupBadges(outline)),
  );
}

function groupBody(group, run, params) {
  const scoreOf = (rollout) => (isNumber(rollout.reward) ? rollout.reward : rollout.reward ? Infinity : -Infinity);
  const ranked = group.rollouts
    .map((rollout, position) => ({ rollout, position }))
    .sort((one, other) => scoreOf(other.rollout) - scoreOf(one.rollout) || 0);
  // A dump may hold no advantages. The reward above the group's mean is then what they would be, before any scaling.
  const hasAdvantages = group.rollouts.some(({ advantage }) => advantage != null);
  const mean = meanOf(group.rollouts.map(({ reward }) => reward).filter(isNumber));
  const leadOf = (rollout) =>
    hasAdvantages ? rollout.advantage : isNumber(rollout.reward) ? +(rollout.reward - mean).toFixed(10) : null;
  const largest = Math.max(...group.rollouts.map(leadOf).filter(isNumber).map(Math.abs));
  const meaning = hasAdvantages ? "its advantage" : "its reward less the group's mean";
  const canLabel = source.isServer && !run.whyNoLabels;
  const isLong = group.rollouts.some(({ completion }) => JSON.stringify(completion).length > 500);
  const cards = ranked.map(({ rollout, position }) =>
    rolloutCard(
      rollout,
      position,
      group,
      run,
      { lead: leadOf(rollout), largest, meaning },
      rollout.id === params.rollout,
    ),
  );
  return [
    promptCard(
      group,
      group.promptId &&
        el(
          "a",
          { id: "follow", href: linkTo("prompt", { prompt: group.promptId }) },
          "Follow this prompt through the run →",
        ),
    ),
    el(
      "div.toolbar",
      el("h2", countOf(group.rollouts.length, "rollout")),
      el(
        "span.quiet.grow",
        group.tied
          ? "All got the same reward, so this group teaches nothing."
          : `The best first, each with a bar for ${meaning}.`,
        canLabel && el("span.keys-hint", " j and k choose one; f, h and u label it."),
      ),
      toggleField("wide", "Full text", "One below the other, at full length"),
    ),
    el(`div.rollouts${params.wide ? ".wide" : isLong ? ".long" : ""}`, cards),
    source.isServer && run.whyNoLabels && el("p.quiet", run.whyNoLabels),
  ];
}

function promptCard(group, link) {
  const columns = Object.entries(group.columns).map(([name, value]) =>
    el("span.chip", el("span.name", name), el("b", value)),
  );
  const text = group.prompt
    ? el("div.text.prompt-text", { tabindex: 0 }, textParts(group.prompt))
    : el("p.quiet", "Its text is not here.");
  return el(
    "section.card.prompt",
    el("header", el("h2", "Prompt"), link),
    text,
    columns.length > 0 && el("div.chips", columns),
  );
}

function rolloutCard(rollout, position, group, run, { lead, largest, meaning }, isMeant) {
  const noteBox =
    source.isServer &&
    !run.whyNoLabels &&
    rollout.label &&
    el("input.note", {
      ...{
        type: "text",
        "aria-label": "A note on the label",
        placeholder: "Add a note",
        value: rollout.note ?? "",
        maxlength: 2000,
      },
      onchange: ({ target }) => storeLabel(run, rollout, group.step, rollout.label, target.value),
    });
  const tone = toneOf(lead);
  return el(
    `article.card.rollout${isMeant ? ".meant" : ""}`,
    {
      "data-key": `rollout ${position}`,
      "data-item": true,
      "data-rollout": rollout.id,
      "data-meant": isMeant,
      tabindex: 0,
      "aria-label": `Rollout ${position + 1}`,
    },
    el(
      "header",
      el("span.quiet", `#${position + 1}`),
      el("span.reward", el("span.quiet", "reward "), el("b", number(rollout.reward))),
      lead != null && el("span.advantage", { title: meaning }, signedBar(lead, largest), el(`b.${tone}`, signed(lead))),
    ),
    el("div.chips", scoreChips(rollout)),
    el(
      "div.text.completion",
      rollout.completion ? textParts(rollout.completion) : el("p.quiet", "Its text is not here."),
    ),
    rollout.history && el("details.history", el("summary", "Episode history"), el("pre", rollout.history)),
    rollout.reason && el("p.reason", badge("audited", "accent"), rollout.reason),
    el("footer", lengthText(rollout), labelButtons(run, rollout, group.step)),
    noteBox || (rollout.note && el("p.quiet", rollout.note)),
  );
}

// A prompt or a completion: its turns, and within them reasoning, tool calls and their results.
function textParts(parts) {
  const shown = parts.filter((part) => [part.text].flat().join("").trim() || part.role || part.text.length > 1);
  if (!shown.length)
    return el("p.quiet", parts.some((part) => part.text.length && part.text[0]) ? "(only white space)" : "(empty)");
  return shown.map((part) => {
    const pieces = [part.text].flat();
    if (parts.length > 1) {
      pieces[0] = pieces[0].replace(/^\n+/, "");
      pieces[pieces.length - 1] = pieces.at(-1).replace(/\n+$/, "");
    }
    const title = [part.role !== "tool" && part.role, PART_TITLES[part.kind]].filter(Boolean).join(" · ");
    return el(
      `div.part.${part.kind}${part.role ? ".turn" : ""}`,
      title && el("span.part-title", title),
      el("pre", markedText(pieces)),
    );
  });
}
