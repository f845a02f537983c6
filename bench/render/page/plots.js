// Plots that fit in a table's cell. A figure is [value] or [value, low, high].

// A scale maps a value to a percentage of the width, and has a few `ticks` to label.
// It spans all rows, so that a filter does not move the dots.
function logScale(values, reference, base) {
  let [low, high] = [reference ?? Infinity, reference ?? 0];
  for (const value of values) {
    if (value > 0) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (high === 0) [low, high] = [1, 1];
  const exponent = (value) => Math.log(value) / Math.log(base);
  const first = Math.floor(exponent(low) + 1e-9);
  const last = Math.max(first + 1, Math.ceil(exponent(high) - 1e-9));
  const at = (value) => Math.max(0, Math.min(1, (exponent(value) - first) / (last - first))) * 100;
  const roomy = reference && Math.abs(at(reference) - 50) <= 15;
  return { at, reference, ticks: [base ** first, ...(roomy ? [reference] : []), base ** last] };
}

// From nothing to the whole bound. What is beyond it sits at the end.
const shareScale = { at: (share) => Math.min(1, share) * 100, reference: 1, ticks: [0, 1] };

// The same distance either side of no change.
function changeScale(ratios) {
  const furthest = ratios.reduce((most, ratio) => Math.max(most, Math.abs(ratio - 1)), 0);
  const reach = [0.25, 0.5].find((candidate) => candidate >= furthest) ?? 1;
  const at = (ratio) => 50 + Math.max(-1, Math.min(1, (ratio - 1) / reach)) * 50;
  return { at, reference: 1, ticks: [1 - reach, 1 + reach] };
}

function placed(name, from, to, text) {
  const mark = element("span", { class: name }, text);
  mark.style.left = `${from}%`;
  if (to != null) mark.style.width = `${to - from}%`;
  return mark;
}

function axis(scale, format) {
  const ticks = scale.ticks.map((tick) => placed("tick", scale.at(tick), null, format(tick)));
  return element("div", { class: "axis", "aria-hidden": true }, ticks);
}

function dotPlot(scale, [value, low, high], bare) {
  return element(
    "div",
    { class: "track", "aria-hidden": true },
    scale.reference && placed("reference", scale.at(scale.reference)),
    low == null ? null : placed("spread", scale.at(low), scale.at(high)),
    placed(bare ? "dot bare" : "dot", scale.at(value)),
  );
}

// A row's time in each run, with its steps in the colour of their verdict.
function historyPlot({ times, steps }, runs) {
  const logs = times.filter(Boolean).flat().filter((time) => time > 0).map(Math.log);
  const [low, high] = [Math.min(...logs), Math.max(...logs)];
  const span = Math.max(high - low, Math.log(1.3)); // So that noise is not drawn as a cliff.
  const x = (run) => `${2 + (96 * run) / (runs.length - 1)}%`;
  const y = (time) => `${50 - (84 * (Math.log(time || Math.exp(low)) - (low + high) / 2)) / span}%`;
  const line = (run1, time1, run2, time2, more) =>
    shape("line", { x1: x(run1), y1: y(time1), x2: x(run2), y2: y(time2), ...more });

  const marks = [];
  let last = null;
  times.forEach((figure, run) => {
    if (!figure) return;
    const [time, from, to] = figure;
    const state = { "data-state": steps.find((step) => step.to === run)?.state };
    if (from != null) marks.push(line(run, from, run, to, { class: "spread" }));
    if (last != null) marks.push(line(last, times[last][0], run, time, state));
    const tip = shape("title", {}, `${runs[run]}: ${asTime(time)}`);
    marks.push(shape("circle", { cx: x(run), cy: y(time), r: 3, ...state }, tip));
    last = run;
  });
  const values = times.map((figure) => (figure ? asTime(figure[0]) : "not measured"));
  return shape("svg", { class: "history", role: "img", "aria-label": values.join(", ") }, marks);
}
