// What is drawn across a chart: findings, actions, commands, values that were not finite, and a target.
const MARK_DASHES = { info: [4, 4], warning: [4, 4], critical: [4, 4], action: [], command: [1, 3] };
const LABEL_LANES = 4;
const MAX_DRAWN_VETOES = 10; // more would hide the curve, and become ticks

function drawMarks(plot, spec, scale) {
  const { ctx: context, bbox: box } = plot;
  const ratio = uPlot.pxRatio;
  const [from, to] = [plot.scales.x.min, plot.scales.x.max];
  const xOf = (step) => Math.round(plot.valToPos(clamp(step, from, to), "x", true));
  const rule = (start, end, colour, dashes, width = 1) => {
    Object.assign(context, { strokeStyle: colour, lineWidth: width * ratio });
    context.setLineDash(dashes.map((length) => length * ratio));
    context.beginPath();
    context.moveTo(...start);
    context.lineTo(...end);
    context.stroke();
  };
  context.save();
  (spec.target ?? []).forEach(([step, value], index) => {
    if (value == null) return;
    const y = plot.valToPos(scale.place(value), "y", true);
    rule([xOf(step), y], [xOf(spec.target[index + 1]?.[0] ?? to), y], themeColour("quiet"), [2, 3]);
  });
  const alarm = themeColour("critical");
  for (const step of spec.broken ?? []) {
    if (step >= from && step <= to)
      rule([xOf(step), box.top + box.height - 7 * ratio], [xOf(step), box.top + box.height], alarm, [], 2);
  }

  // What was found before the first step stands at the first.
  const marks = (spec.marks ?? []).filter((mark) => mark.step <= to && (mark.step >= from || spec.startsAtFirst));
  const hasManyVetoes = marks.filter((mark) => mark.isVeto).length > MAX_DRAWN_VETOES;
  const palette = Object.fromEntries(Object.keys(MARK_DASHES).map((kind) => [kind, themeColour(kind)]));
  context.globalAlpha = spec.labelsMarks ? 0.8 : 0.45;
  for (const mark of marks) {
    const height = mark.isVeto && hasManyVetoes ? 7 * ratio : box.height;
    rule([xOf(mark.step), box.top], [xOf(mark.step), box.top + height], palette[mark.kind], MARK_DASHES[mark.kind]);
  }
  context.globalAlpha = 1;
  if (spec.labelsMarks)
    drawLabels(
      context,
      box,
      marks.map((mark) => ({ text: mark.label, x: xOf(mark.step), colour: palette[mark.kind] })),
    );
  context.restore();
}

// Each goes into the first lane where it touches no other. One that fits nowhere is still in the list of events.
function drawLabels(context, box, labels) {
  const ratio = uPlot.pxRatio;
  const lanes = Array.from({ length: LABEL_LANES }, () => []);
  const written = new Set();
  const paper = themeColour("card");
  Object.assign(context, {
    font: `${11 * ratio}px ${getComputedStyle(document.body).fontFamily}`,
    textAlign: "left",
    textBaseline: "top",
  });
  for (const { text, x, colour } of labels) {
    const width = context.measureText(text).width + 8 * ratio;
    const left = x + width > box.left + box.width ? x - width - ratio : x + ratio;
    const lane = lanes.findIndex((taken) => taken.every(([start, end]) => left > end || left + width < start));
    if (lane < 0 || written.has(text) || left < box.left) continue;
    lanes[lane].push([left, left + width]);
    written.add(text);
    const top = box.top + lane * 15 * ratio;
    context.fillStyle = `${paper}d0`;
    context.fillRect(left, top, width, 14 * ratio);
    context.fillStyle = colour;
    context.fillText(text, left + 4 * ratio, top + 2 * ratio);
  }
}
