// Numbers and counts in words, as `_core/text.py` has them.
const NEGLIGIBLE = 1e-12;

function number(value) {
  if (value == null) return "n/a";
  if (typeof value === "string") return value;
  const size = Math.abs(value);
  if (size > 0 && size < NEGLIGIBLE) return "about 0";
  if (size >= 1000 && size < 1e7) return whole(Math.round(value));
  const rounded = +value.toPrecision(3);
  return size >= 1e7 || (size > 0 && size < 1e-4) ? rounded.toExponential().replace("+", "") : String(rounded);
}

const whole = (count) => count.toLocaleString("en-US");
const signed = (value) => (value > 0 ? `+${number(value)}` : number(value));
const countOf = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const isNumber = (value) => typeof value === "number";
const meanOf = (values) => (values.length ? values.reduce((sum, value) => sum + value, 0) / values.length : null);

// A rare thing is not rounded to 0%, nor a common one to 100%.
function percent(share) {
  if (share == null) return "n/a";
  if (share > 0 && share < 0.0005) return "<0.1%";
  const isExtreme = (share > 0 && share < 0.05) || (share > 0.99 && share < 1);
  return `${+(100 * share).toFixed(isExtreme ? 1 : 0)}%`;
}

function ago(seconds) {
  const units = [
    ["day", 86400],
    ["hour", 3600],
    ["minute", 60],
  ];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? [];
  return unit ? `${countOf(Math.floor(seconds / size), unit)} ago` : "just now";
}
