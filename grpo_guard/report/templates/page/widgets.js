// The small parts that several views share.
const TYPING_PAUSE_MS = 400;
const JUDGEMENTS = { f: "fine", h: "hack", u: "unsure" };

const badge = (text, tone = "", title = null) => el(`span.badge.${tone}`, { title }, text);
const notice = (text, tone = "") => el(`p.notice.${tone}`, { role: tone === "critical" ? "alert" : null }, text);
const emptyState = (title, ...lines) =>
  el(
    "div.empty",
    el("h2", title),
    lines.map((line) => el("p", line)),
  );
const waiting = (text) => el("p.waiting", { role: "status" }, el("i.spinner"), text);
const toneOf = (value) => (value < 0 ? "below" : value > 0 ? "above" : "");
const verdictBadge = (verdict) => el(`span.verdict.${verdict}`, verdict);
const groupLink = (place, more = {}) =>
  linkTo("group", { split: place.split === "eval" && "eval", step: place.step, round: place.round, ...more });

// Text, or a list in which every second piece is a match.
function markedText(text) {
  return [text].flat().map((piece, index) => (index % 2 ? el("mark", piece) : piece));
}

function progressBar(share) {
  return el("span.bar", { "aria-hidden": "true" }, el("i", { style: `width: ${100 * clamp(share, 0, 1)}%` }));
}

// A bar to the right of the middle for what is above 0, and to the left for what is below.
function signedBar(value, largest) {
  const share = isNumber(value) && largest ? 50 * clamp(Math.abs(value) / largest, 0, 1) : 0;
  const style = `width: ${share}%; left: ${value < 0 ? 50 - share : 50}%`;
  return el("span.bar.signed", { "aria-hidden": "true" }, el(`i.${value < 0 ? "below" : "above"}`, { style }));
}

// `points` are pairs of a step and a value. Each stands at its own step within `range`.
function sparkline(points, [from, to]) {
  const values = points.map(([, value]) => value).filter(isNumber);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const span = Math.max(high - low, 0.02 * Math.max(Math.abs(low), Math.abs(high))) || 1;
  let path = "";
  points.forEach(([step, value], index) => {
    if (value == null) return;
    const place = `${(2 + (116 * (step - from)) / (to - from || 1)).toFixed(1)} ${(14 - (24 * (value - (low + high) / 2)) / span).toFixed(1)}`;
    path += points[index - 1]?.[1] == null ? `M${place}h0` : `L${place}`;
  });
  return el("svg.spark", { viewBox: "0 0 120 28", "aria-hidden": "true" }, el("path", { d: path }));
}

// A group's rewards as dots on a line from `low` to `high`.
function rewardDots(rewards, [low, high]) {
  const xOf = (reward) => (high > low ? 5 + (70 * (reward - low)) / (high - low) : 40);
  const dots = rewards.filter(isNumber).map((reward) => el("circle", { cx: xOf(reward).toFixed(1), cy: 6, r: 3.5 }));
  return el(
    "svg.dots",
    { viewBox: "0 0 80 12", "aria-hidden": "true" },
    el("line", { x1: 1, x2: 79, y1: 6, y2: 6 }),
    dots,
  );
}

function rewardRange(outlines) {
  const rewards = outlines.flatMap((outline) => outline.rewards.filter(isNumber));
  return [
    rewards.reduce((low, reward) => Math.min(low, reward), Infinity),
    rewards.reduce((high, reward) => Math.max(high, reward), -Infinity),
  ];
}

// A box for a parameter. Unless it `waitsForEnter`, a pause in typing is enough.
function textField(name, label, { placeholder, waitsForEnter, className = "" } = {}) {
  const view = currentRoute().view;
  const apply = (input, how) => {
    clearTimeout(input.pause);
    const route = currentRoute();
    const isChanged = input.value !== (route.params[name] ?? "");
    if (input.isConnected && route.view === view && isChanged) go(linkWith({ [name]: input.value, after: null }), how);
  };
  return el(`input.${className}`, {
    ...{
      id: name,
      type: "search",
      "aria-label": label,
      placeholder: placeholder ?? label,
      value: currentRoute().params[name] ?? "",
    },
    ...{ autocomplete: "off", autocapitalize: "off", spellcheck: "false" },
    oninput: ({ target }) => {
      clearTimeout(target.pause);
      if (!waitsForEnter || !target.value) target.pause = setTimeout(apply, TYPING_PAUSE_MS, target, "typing");
    },
    onchange: ({ target }) => apply(target, "adjust"),
  });
}

function choiceField(name, label, choices) {
  const chosen = currentRoute().params[name] ?? "";
  const options = Object.entries(choices).map(([value, text]) =>
    el("option", { value, selected: value === chosen }, text),
  );
  return el(
    "select",
    {
      id: name,
      "aria-label": label,
      onchange: ({ target }) => go(linkWith({ [name]: target.value, after: null }), "adjust"),
    },
    options,
  );
}

function toggleField(name, text, title) {
  const isOn = !!currentRoute().params[name];
  const onclick = () => go(linkWith({ [name]: !isOn, after: null }), "adjust");
  return el("button.toggle", { id: name, type: "button", "aria-pressed": String(isOn), title, onclick }, text);
}

// The steps that the address asks for, within those that there are.
function chosenRange([first, last]) {
  const from = clamp(wholeParam("from") ?? first, first, last);
  const to = clamp(wholeParam("to") ?? last, first, last);
  return from <= to ? [from, to] : [first, last];
}

// An end that is the run's own is left open, so that it follows a live run.
function zoomTo(range, [first, last]) {
  const [from, to] = range ?? [first, last];
  go(
    linkWith({
      from: from > first ? Math.min(from, last) : null,
      to: to < last ? Math.max(to, first) : null,
      after: null,
    }),
    "adjust",
  );
}

// Both boxes are read at once. While the first is past the second, the reader is taken to be halfway through.
function rangeFields(extent) {
  const [first, last] = extent;
  const [from, to] = chosenRange(extent);
  const onchange = () => {
    const boxes = ["from", "to"].map((id) => document.getElementById(id));
    const ends = boxes.map((box, index) =>
      box.value === "" ? extent[index] : clamp(Math.round(+box.value), first, last),
    );
    boxes.forEach((box, index) => (box.value = ends[index]));
    boxes[1].setCustomValidity(ends[0] > ends[1] ? "The last step must not come before the first." : "");
    if (ends[0] <= ends[1]) zoomTo(ends, extent);
  };
  const onkeydown = (event) =>
    event.key === "Enter" && setTimeout(() => document.getElementById("to")?.reportValidity());
  const box = (id, label, value) =>
    el("input.step", { id, type: "number", min: first, max: last, "aria-label": label, value, onchange, onkeydown });
  const showAll = () => {
    zoomTo(null, extent);
    ["from", "to"].forEach((id, index) =>
      Object.assign(document.getElementById(id), { value: extent[index] }).setCustomValidity(""),
    );
  };
  return el(
    "span.range",
    ...["Steps", box("from", "From step", from), "to", box("to", "To step", to)],
    el(
      "button",
      { id: "reset", type: "button", "aria-disabled": String(from === first && to === last), onclick: showAll },
      "All",
    ),
  );
}

function labelButtons(run, rollout, step) {
  if (!source.isServer || run.whyNoLabels) return rollout.label && badge(rollout.label, rollout.label);
  const button = ([key, label]) => {
    const attributes = {
      type: "button",
      "data-label": key,
      tabindex: -1,
      "aria-pressed": String(rollout.label === label),
      title: `Press ${key}`,
    };
    return el(
      `button.${label}`,
      { ...attributes, onclick: () => storeLabel(run, rollout, step, label, rollout.note) },
      el("u", key),
      label.slice(1),
    );
  };
  return el("span.labels", { role: "group", "aria-label": "Label" }, Object.entries(JUDGEMENTS).map(button));
}

let lastLabel = Promise.resolve();

// One after the other, as the last label of a rollout is the one that holds.
function storeLabel(run, rollout, step, label, note = "") {
  lastLabel = lastLabel.then(async () => {
    try {
      await source.label({ run: run.id, id: rollout.id, step, label, note });
      const copies = (currentSearch?.rows ?? []).filter((row) => row.id === rollout.id);
      for (const each of [rollout, ...copies]) Object.assign(each, { label, note });
      toast(`Labelled ${label}.`);
      show("refresh");
    } catch (error) {
      toast(`The label was not stored. ${error.message}`, "critical");
    }
  });
}

function toast(text, tone = "") {
  const node = document.getElementById("toast");
  Object.assign(node, { textContent: text, className: `shown ${tone}` });
  clearTimeout(node.fading);
  node.fading = setTimeout(() => (node.className = ""), tone ? 8000 : 1500);
}
