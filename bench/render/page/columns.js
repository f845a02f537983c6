// The page's data, and the columns that several of its tables share.

const data = JSON.parse(document.getElementById("data").textContent);

const STATES_WORST_FIRST = [
  "fail", "regressed", "inconclusive", "wrong", "near miss", "skipped",
  "new", "improved", "diverges", "unchanged", "pass",
];
const gravity = ({ state }) => (state ? STATES_WORST_FIRST.indexOf(state) : null);

const nameColumn = {
  title: "Name",
  kind: "name",
  key: (row) => `${row.utility} ${row.work ?? ""}`,
  cell: (row) => [
    element("span", { class: "contender" }, row.contender),
    element("span", { class: "utility", title: row.id }, breakable(row.utility)),
    row.work && element("small", {}, row.work),
  ],
};

const stateColumn = {
  title: "Result",
  kind: "narrow",
  key: gravity,
  cell: (row) => badge(row.state),
};

// A column of dots on one scale. `note` is the small print beside a value.
function plotColumn({ title, figure, scale, format, note, estimated, text }) {
  const cell = (row) => {
    const shown = figure(row);
    if (!shown) return null;
    const [value, low, high] = shown;
    const own = [format(value), low == null ? null : `${format(low)} to ${format(high)}`];
    const [written, range] = text?.(row) ?? own;
    const aside = note?.(row);
    const label = [written, aside && element("small", {}, aside)];
    const plot = dotPlot(scale, shown, estimated && low == null);
    return element("div", { title: range }, element("div", { class: "value" }, label), plot);
  };
  return { title, key: (row) => figure(row)?.[0], cell, axis: axis(scale, format) };
}

// A tight interval hides behind its dot, so it is also written out.
function halfWidth([value, low, high]) {
  if (low == null) return null;
  return high > 3 * low ? "noisy" : `±${Math.ceil((50 * (high - low)) / value)}%`;
}

// Null if no row has the figure.
function estimateColumn(rows, field, title, format, scaleOf, remark) {
  const values = rows.filter((row) => row[field]).map((row) => row[field][0]);
  if (values.length === 0) return null;
  const figure = (row) => row[field];
  const note = (row) => [halfWidth(row[field]), remark?.(row)].filter(Boolean).join(" ");
  return plotColumn({ title, figure, scale: scaleOf(values), format, note, estimated: true });
}

// The gate's interval is lopsided, so it is written out, as its findings have it.
function changeColumn(rows) {
  const values = rows.filter((row) => row.change).map((row) => row.change[0]);
  if (values.length === 0) return null;
  return plotColumn({
    title: "vs baseline",
    figure: (row) => row.change,
    scale: changeScale(values),
    format: asChange,
    text: (row) => row.changeText,
    note: (row) => row.changeText[1],
    estimated: true,
  });
}

const ratioScale = (ratios) => logScale(ratios, 1, 2);

// A dot for each pair of processes: this build's time over the baseline's.
function pairsColumn(rows) {
  const ratios = (row) => (row.pairs ?? []).map(([before, now]) => now / before);
  if (!rows.some((row) => row.pairs)) return null;
  const scale = changeScale(rows.flatMap(ratios));
  const cell = (row) => {
    if (!row.pairs) return null;
    const title = row.pairs.map((pair) => pair.map(asTime).join(" → ")).join("\n");
    const plot = dotPlot(scale, ratios(row).slice(0, 1), true);
    plot.append(...ratios(row).slice(1).map((ratio) => placed("dot bare", scale.at(ratio))));
    return element("div", { title }, element("div", { class: "value" }, `${row.pairs.length} pairs`), plot);
  };
  return { title: "Pairs", key: (row) => row.pairs?.length, cell, axis: axis(scale, asChange) };
}

const timeColumn = {
  title: "Time",
  kind: "narrow",
  key: (row) => row.time?.[0],
  cell: ({ time, kernels }) => time && [
    asTime(time[0]),
    element("small", {}, halfWidth(time)),
    kernels != null && element("small", {}, ` kernels ${asTime(kernels)}`),
  ],
};

// Errors of different dtypes compare only as shares of their bounds, which a report may lack.
const errorField = data.checks.some((check) => check.bound != null) ? "bound" : "error";
const errorOf = (row) => (row[errorField] == null ? null : [row[errorField]]);

function errorColumn(figure, note) {
  if (errorField === "bound") {
    return plotColumn({ title: "Error ÷ bound", figure, scale: shareScale, format: asShare, note });
  }
  const scale = logScale(data.checks.map((check) => check.error), null, 10);
  return plotColumn({ title: "Error", figure, scale, format: digits, note });
}
const absoluteError = (row) => (errorField === "bound" && row.error ? digits(row.error) : null);
