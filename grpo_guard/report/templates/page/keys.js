// The keyboard. A chart has keys of its own, in chart.js.
const KEY_HELP = [
  ["1 to 5", "The tabs of a run"],
  ["r", "All runs"],
  ["/", "The search box"],
  ["j, k", "The next or previous run or rollout"],
  ["Enter", "Open it"],
  ["x", "Choose a run to compare"],
  ["f, h, u", "Label a rollout fine, hack or unsure"],
  ["n, p", "The next or previous group"],
  ["[, ]", "The previous or next step"],
  ["←, →", "In a chart: move. With Shift, further"],
  ["+, -, 0", "In a chart: zoom in, out, or show all"],
];

function keyHelp() {
  const rows = KEY_HELP.map(([keys, meaning]) => el("tr", el("td.nowrap", el("kbd", keys)), el("td", meaning)));
  return el(
    "dialog",
    { id: "help", "aria-label": "Keys" },
    el("h2", "Keys"),
    el("table", rows),
    el("form", { method: "dialog" }, el("button", "Close")),
  );
}

function focusItem(item) {
  (item?.querySelector("[data-open]") ?? item)?.focus({ preventScroll: true });
  item?.scrollIntoView({ block: "nearest" });
}

function onKey(event) {
  if (
    event.ctrlKey ||
    event.metaKey ||
    (event.altKey && !"[]".includes(event.key)) ||
    document.getElementById("help").open
  )
    return;
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (event.key === "Escape") {
      event.preventDefault();
      event.target.blur();
    }
    return;
  }
  const items = [...document.querySelectorAll("[data-item]")];
  const item = event.target.closest("[data-item]");
  const key = event.key;
  if (key === "j" || key === "k") {
    const first = items.find((each) => each.getBoundingClientRect().top >= 0) ?? items.at(-1);
    focusItem(item ? items[items.indexOf(item) + (key === "j" ? 1 : -1)] : first);
  } else if (key in JUDGEMENTS && document.querySelector("[data-rollout]")) {
    const button = item?.querySelector(`[data-label=${key}]`);
    if (button && !event.repeat) button.click();
    else if (!button) toast(shown.run.whyNoLabels ?? "Choose a rollout first, with j or a click.", "warning");
  } else if (key === "x") item?.querySelector("input[type=checkbox]")?.click();
  else if (key === "/" && document.querySelector("input[type=search]"))
    document.querySelector("input[type=search]").focus();
  else if (key === "?") document.getElementById("help").showModal();
  else if (key === "r" && source.isServer) go("#/");
  else if (/^[1-9]$/.test(key)) document.querySelectorAll(".tabs a")[key - 1]?.click();
  else if (shown.keys?.[key]) go(shown.keys[key]);
  else return;
  event.preventDefault();
}
