// The data of the offline page, which `report/html.py` has put into it. source_server.js has the same questions.

function pageSource(data) {
  const html = (id) => document.getElementById(id)?.innerHTML ?? "";
  const sections = data.run.sections.map((_, position) => ({
    ...data.sections[position],
    html: html(`section-${position}`),
  }));
  const run = { ...data.run, head: html("head"), details: html("details") };
  const groups = data.groups;
  const textOf = (parts) => (parts ?? []).map((part) => part.text).join("");

  // Plain text only: a browser cannot stop a pattern that backtracks.
  function finder({ match, matchCase }) {
    return match ? new RegExp(`(${match.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, matchCase ? "" : "i") : null;
  }

  const marked = (parts, pattern) =>
    parts && parts.map((part) => ({ ...part, text: pattern ? part.text.split(pattern) : part.text }));

  function excerpt(parts, pattern) {
    if (!parts) return null;
    const text = textOf(parts);
    const start = pattern ? Math.max(text.search(pattern) - 80, 0) : 0;
    const end = start + 320 + (pattern?.source.length ?? 0);
    const shown = `${start ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`;
    return pattern ? shown.split(pattern) : shown;
  }

  function ending(parts) {
    const text = textOf(parts).trim();
    return parts ? (text.length > 200 ? `…${text.slice(-200)}` : text) : null;
  }

  function outline(group) {
    const { split, round, step, position, promptId, columns, tied, rollouts } = group;
    return {
      ...{ split, round, step, position, promptId, columns, tied },
      prompt: ending(group.prompt),
      hasText: rollouts.some((rollout) => rollout.completion),
      ids: rollouts.map((rollout) => rollout.id),
      rewards: rollouts.map((rollout) => rollout.reward),
      audited: rollouts.some((rollout) => rollout.reason),
      labels: rollouts.map((rollout) => rollout.label).filter(Boolean),
    };
  }

  function isShown(rollout, kind) {
    if (kind === "audit") return !!rollout.reason;
    if (kind === "random") return !!rollout.random;
    if (kind === "unlabelled") return !!rollout.reason && !rollout.label;
    return !kind || kind === "eval" || kind === "train" || rollout.label === kind;
  }

  function sortKey(order, group, rollout, position) {
    const [field, sign] =
      { high: ["reward", -1], low: ["reward", 1], advantage: ["advantage", -1], long: ["length", -1] }[order] ?? [];
    const first = field ? (isNumber(rollout[field]) ? sign * rollout[field] : 1e300) : 0;
    const time = order === "old" ? 1 : -1;
    return [first, time * group.step, time * (group.split === "eval"), time * group.round, group.position, position];
  }

  async function search(query) {
    const pattern = finder(query);
    const inPrompts = query.within === "prompt";
    const after = query.after && JSON.parse(query.after);
    const totals = { found: 0, searched: 0, withText: 0 };
    const hits = [];
    for (const group of groups) {
      if (group.step < (query.from ?? -Infinity) || group.step > (query.to ?? Infinity)) continue;
      const isOfOtherSplit = ["train", "eval"].includes(query.show) && group.split !== query.show;
      const passes = !isOfOtherSplit && (!query.prompt || group.promptId === query.prompt);
      group.rollouts.forEach((rollout, position) => {
        totals.searched += 1;
        totals.withText += !!rollout.completion;
        if (!passes || !isShown(rollout, query.show)) return;
        if (pattern && !pattern.test(textOf(inPrompts ? group.prompt : rollout.completion))) return;
        totals.found += 1;
        const key = sortKey(query.order, group, rollout, position);
        if (!after || compareKeys(key, after) > 0) hits.push({ key, group, rollout, position });
      });
    }
    hits.sort((one, other) => compareKeys(one.key, other.key));
    const rows = hits.slice(0, query.limit).map(({ key, group, rollout, position }) => ({
      ...{ ...rollout, key, position, split: group.split, round: group.round, step: group.step, group: group.position },
      prompt: inPrompts && pattern ? excerpt(group.prompt, pattern) : ending(group.prompt),
      excerpt: excerpt(rollout.completion, inPrompts ? null : pattern),
    }));
    return { ...totals, rows, next: null, progress: 1 };
  }

  async function step(query) {
    const ofSplit = groups.filter((group) => group.split === query.split);
    const steps = [...new Set(ofSplit.map((group) => group.step))];
    const wanted = ofSplit.find((group) => group.round === query.round)?.step ?? query.step ?? Infinity;
    const position = Math.max(
      steps.findLastIndex((known) => known <= wanted),
      0,
    );
    return {
      ...{
        step: steps[position],
        earlier: steps[position - 1],
        later: steps[position + 1],
        first: steps[0],
        last: steps.at(-1),
      },
      groups: ofSplit.filter((group) => group.step === steps[position]).map(outline),
    };
  }

  async function group(query) {
    const found = groups.find(
      (each) => each.split === query.split && each.round === query.round && each.position === query.group,
    );
    const pattern = finder(query);
    const inPrompts = query.within === "prompt";
    const rollouts = found.rollouts.map((rollout) => ({
      ...rollout,
      completion: marked(rollout.completion, inPrompts ? null : pattern),
    }));
    return { ...found, prompt: marked(found.prompt, inPrompts ? pattern : null), rollouts };
  }

  async function prompt(query) {
    const own = groups.filter((each) => each.promptId === query.prompt).sort((one, other) => one.step - other.step);
    const stride = Math.ceil(own.length / 24);
    const shown = own.filter((_, position) => position % stride === 0 || position === own.length - 1);
    return { count: own.length, outlines: own.map(outline), groups: shown };
  }

  return {
    isServer: false,
    run: async () => run,
    charts: async () => data.charts,
    section: async (query) => sections[query.section],
    ...{ search, step, group, prompt },
  };
}

function compareKeys(one, other) {
  const position = one.findIndex((value, index) => value !== other[index]);
  return position < 0 ? 0 : one[position] - other[position];
}
