// What a chart draws of a series, and on which axis.
const MEANS_ACROSS = 40; // the bold line averages over this share of what is in view
const FEW_POINTS = 50; // with fewer, each gets a dot
const MANY_POINTS = 100; // with fewer, nothing is averaged
const LOG_RATIO = 50; // a heavy-tailed metric gets a log axis once its values are this far apart

// The part of a series that is in view. A long stretch without values is a gap, and no straight line.
function pointsIn(series, [from, to]) {
  const all = series.steps.by
    ? series.values.map((_, index) => series.steps.from + index * series.steps.by)
    : series.steps;
  const first = Math.max(
    all.findLastIndex((step) => step <= from),
    0,
  );
  const past = all.findIndex((step) => step >= to);
  const end = past < 0 ? all.length : past + 1;
  const spacings = all
    .slice(1, 400)
    .map((step, index) => step - all[index])
    .sort((one, other) => one - other);
  const longest = 10 * (spacings[spacings.length >> 1] ?? Infinity);
  const points = { steps: [], values: [], lows: series.lows && [], highs: series.highs && [] };
  const add = (step, index) => {
    points.steps.push(step);
    for (const name of ["values", "lows", "highs"]) points[name]?.push(series[name][index] ?? null);
  };
  for (let index = first; index < end; index += 1) {
    if (index > first && !series.dots && all[index] - all[index - 1] > longest) add(all[index - 1] + 0.5, -1);
    add(all[index], index);
  }
  return points;
}

// A trailing mean, so that no point shows what came after it. A gap stays a gap.
function smoothed(values) {
  const size = Math.round(values.length / MEANS_ACROSS);
  const recent = [];
  let sum = 0;
  return values.map((value, index) => {
    if (value == null) return null;
    recent.push(value);
    sum += value - (recent.length > size ? recent.shift() : 0);
    if (index % size === 0) sum = recent.reduce((total, each) => total + each, 0); // a huge value leaves its rounding behind
    return sum / recent.length;
  });
}

// `place` takes a value to its height. `ticks` and `label` are given where uPlot's own would not do.
function scaleFor(kind, columns) {
  let [low, high, least] = [Infinity, -Infinity, Infinity];
  for (const column of columns) {
    for (const value of column) {
      if (value == null) continue;
      [low, high] = [Math.min(low, value), Math.max(high, value)];
      if (value > NEGLIGIBLE) least = Math.min(least, value);
    }
  }
  const linear = { place: (value) => value, label: tickText };
  if (low > high) return { ...linear, range: [0, 1] };
  if (kind === "share") return { ...linear, range: [-0.03, 1.03], ticks: [0, 0.5, 1], label: percent };
  if (kind === "rate") return { ...linear, range: [-0.04, 1.06].map((end) => end * (high || 1)), label: percent };
  if (kind === "amount") [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (kind === "log" && high / least > LOG_RATIO && low > -0.01 * high) return logScale(least, high, low <= NEGLIGIBLE);
  if (high - low <= Math.max(1e-6 * Math.abs(high), NEGLIGIBLE)) {
    const isZero = Math.abs(high) <= NEGLIGIBLE;
    [low, high] = isZero ? [0, 1] : [Math.min(0, 1.5 * high), Math.max(0, 1.5 * high)];
  }
  return { ...linear, range: [low - 0.06 * (high - low), high + 0.08 * (high - low)] };
}

// A logarithm has no place for 0, so 0 gets a row of its own below the axis.
function logScale(least, high, hasZeros) {
  const top = Math.log10(high);
  const bottom = Math.log10(least);
  const span = top - bottom;
  const zero = bottom - 0.2 * span;
  const stride = Math.ceil(span / 4);
  const ticks = hasZeros ? [zero] : [];
  for (let power = Math.ceil(bottom / stride) * stride; power <= top + 0.06 * span; power += stride) ticks.push(power);
  return {
    isLog: true,
    place: (value) => (value > NEGLIGIBLE ? Math.log10(value) : zero),
    label: (height) => (hasZeros && height === zero ? "0" : tickText(10 ** height)),
    range: [(hasZeros ? zero : bottom) - 0.06 * span, top + 0.08 * span],
    ticks,
  };
}

function tickText(tick) {
  const size = Math.abs(tick);
  if (size < NEGLIGIBLE / 10) return "0";
  const rounded = +tick.toPrecision(7);
  return size >= 1e6 || size < 1e-4
    ? rounded.toExponential().replace("+", "")
    : rounded.toLocaleString("en-US", { maximumFractionDigits: 9 });
}
