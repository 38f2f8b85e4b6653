// The groups of a step, and the audit samples with their search and filters.
(() => {
  if (!byId("samples")) return;
  const PAGE = 10;
  const rounds = data.rounds;
  let position = rounds.length - 1;
  let range = null;
  let shown = PAGE;

  function groupTable(group, chosen) {
    const withText = group.rollouts.some((rollout) => rollout[5] != null);
    const header = ["#", "reward", ...group.scores, "advantage", "tokens", ...(withText ? ["completion"] : [])];
    const rows = group.rollouts.map(([reward, advantage, length, cutOff, scores, text], index) => {
      const numbers = [index + 1, ...[reward, ...scores, advantage].map(short), `${length ?? "n/a"}${cutOff ? " cut" : ""}`];
      const cells = numbers.map((value) => element("td", "", String(value)));
      return element("tr", index === chosen ? "chosen" : "", ...cells, withText ? element("td", "text", element("div", "", text)) : null);
    });
    return element("div", "scroll", element("table", "", element("tr", "", ...header.map((name) => element("th", "", name))), ...rows));
  }

  // A round may hold hundreds of groups, so a table is only made when it is opened.
  function folded(summary, content, open) {
    const details = element("details", "", element("summary", "", summary));
    const fill = () => details.children.length === 1 && details.append(...content().filter(Boolean));
    details.addEventListener("toggle", fill);
    if ((details.open = open)) fill();
    return details;
  }

  function showRound(wanted) {
    const round = rounds[position];
    if (!round) return;
    byId("step").value = wanted ?? round.step;
    const kept = data.roundStride > 1 ? ` This page holds one round in ${data.roundStride}, and those around a mark.` : "";
    byId("round-note").textContent = `Round ${round.index}, generated for step ${round.step}.${kept}`;
    const audited = data.samples.filter((sample) => sample.round === round.index);
    const missing = data.textIsCut ? `Its text is not on this page. Try: grpo-guard rollouts --steps ${round.step}` : "Its text was not kept in these records.";
    const groups = round.groups.map((stored, index) => {
      const group = stored.prompt == null ? (audited.find((s) => s.groupPosition === index)?.group ?? stored) : stored;
      const rewards = group.rollouts.map((rollout) => rollout[0]).filter(Number.isFinite);
      const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
      const summary = `Group ${index + 1} · mean reward ${short(mean)}${group.tied ? " · tied" : ""}${group.columns && ` · ${group.columns}`}`;
      const prompt = () => (group.prompt == null ? element("p", "quiet", missing) : element("pre", "prompt", group.prompt));
      return folded(summary, () => [prompt(), groupTable(group)], index === 0);
    });
    byId("groups").replaceChildren(...groups);
  }

  function card(sample) {
    const link = sample.step == null ? null : element("button", "link", `step ${sample.step}`);
    if (link) link.dataset.step = sample.step;
    const facts = ` · reward ${short(sample.reward)}${sample.label ? ` · labelled ${sample.label}` : ""}`;
    return element(
      "article",
      "sample",
      element("p", "", element("b", "", sample.reason)),
      element("p", "quiet", link, facts),
      sample.prompt == null ? null : element("pre", "prompt", sample.prompt),
      sample.completion == null ? null : element("pre", "completion", sample.completion),
      folded("Its group", () => [groupTable(sample.group, sample.position)], false),
    );
  }

  function matches(sample, words, kind) {
    if (range && (sample.step < range[0] || sample.step > range[1])) return false;
    if (kind && kind !== sample.label && kind !== (sample.random ? "random" : "chosen")) return false;
    sample.text ??= [sample.reason, sample.prompt, sample.completion, sample.group.columns].join("\n").toLowerCase();
    return sample.text.includes(words);
  }

  function showSamples() {
    const reward = (sample, otherwise) => (Number.isFinite(sample.reward) ? sample.reward : otherwise);
    const order = {
      new: (a, b) => b.step - a.step,
      old: (a, b) => a.step - b.step,
      high: (a, b) => reward(b, -1e300) - reward(a, -1e300),
      low: (a, b) => reward(a, 1e300) - reward(b, 1e300),
    }[byId("order").value];
    const words = byId("search").value.trim().toLowerCase();
    const found = data.samples.filter((sample) => matches(sample, words, byId("kind").value)).sort(order);
    const within = range ? `, in steps ${range[0]} to ${range[1]}` : "";
    const held = data.sampleCount > data.samples.length ? ` The run has ${data.sampleCount}.` : "";
    byId("sample-note").textContent = `${found.length} of ${data.samples.length}${within}.${held}`;
    byId("samples").replaceChildren(...found.slice(0, shown).map(card));
    byId("more").hidden = found.length <= shown;
  }

  function showFirstSamples() {
    shown = PAGE;
    showSamples();
  }

  document.addEventListener("step", ({ detail: step }) => {
    position = Math.max(rounds.findLastIndex((round) => round.step <= step), 0);
    showRound(step);
  });
  document.addEventListener("range", (event) => {
    range = event.detail;
    showFirstSamples();
  });
  byId("step").addEventListener("change", () => announce("step", +byId("step").value));
  for (const [id, move] of [["earlier", -1], ["later", 1]]) {
    byId(id).addEventListener("click", () => rounds[position + move] && announce("step", rounds[position + move].step));
  }
  for (const id of ["search", "kind", "order"]) byId(id).addEventListener("input", showFirstSamples);
  byId("more").addEventListener("click", () => {
    shown += 5 * PAGE;
    showSamples();
  });
  showRound();
  showSamples();
})();
