// The sections below what was never checked, drawn from the page's data.

const about = (text) => element("p", { class: "about" }, text);

function addSection(id, title, ...content) {
  const section = element("section", { id }, element("h2", {}, title), ...content);
  document.querySelector("main").append(section);
}

function addMeasurements(rows) {
  const memory = plotColumn({
    title: "Peak memory",
    figure: ({ peak, output }) => (output ? [peak, Math.min(output, peak), peak] : [peak]),
    scale: logScale(rows.map((row) => row.peak), null, 4),
    format: asBytes,
  });
  const overAten = (row) => (row.yardstick === "aten" ? "over aten" : null);
  const columns = [
    nameColumn,
    rows.some((row) => row.state) && stateColumn,
    changeColumn(rows),
    pairsColumn(rows),
    timeColumn,
    estimateColumn(rows, "speedup", "Speed-up", asRatio, ratioScale, overAten),
    estimateColumn(rows, "floor", "Time ÷ floor", asRatio, ratioScale),
    memory,
    rows.some(errorOf) && errorColumn(errorOf, absoluteError),
  ];
  const legend = about(
    "Speed-up is over the original. The floor is the time that the job's bytes or products take. " +
      "A band is the interval over the rounds, and a hollow dot had too few for one. " +
      "Against the baseline, the interval is the gate's. " +
      "Memory's band is what it needs beyond its outputs.",
  );
  const table = new Table(rows, columns.filter(Boolean), 40);
  addSection("measurements", "Measurements", legend, table.nodes);
}

function addTrends({ runs, leftOut, rows }) {
  const omitted = leftOut.map((why) => element("p", {}, badge("skipped", "left out"), ` ${why}`));
  if (rows.length === 0) {
    addSection("trends", "Trends", about("There are no comparable times to follow."), omitted);
    return;
  }
  for (const row of rows) [row.state, row.time] = [row.steps.at(-1)?.state, row.times.at(-1)];
  const stepLine = ({ from, to, state, what }) =>
    element(
      "div",
      { class: "step" },
      [badge(state), " at ", element("code", {}, runs[to])],
      element("small", {}, `after ${runs[from]}: ${what}`),
    );
  const columns = [
    nameColumn,
    {
      title: "Time in each report",
      kind: "wide",
      key: (row) => row.times.filter(Boolean).length,
      cell: (row) => historyPlot(row, runs),
    },
    { ...timeColumn, title: "Last" },
    estimateColumn(rows, "overall", "First to last", asChange, changeScale),
    { title: "Steps", kind: "wide", key: gravity, cell: (row) => row.steps.map(stepLine) },
  ];
  const legend = about(
    `${runs.length} reports, from ${runs[0]} to ${runs.at(-1)}. The line is the measured time. ` +
      "Steps and the change from first to last are the gate's.",
  );
  const table = new Table(sorted(rows, gravity, 1), columns.filter(Boolean), 15);
  addSection("trends", "Trends", legend, omitted, table.nodes);
}

function addErrors(checks) {
  const groups = new Map();
  for (const check of checks.filter(errorOf)) {
    const { utility, contender } = check;
    const key = JSON.stringify([utility, contender]);
    if (!groups.has(key)) groups.set(key, { utility, contender, checks: [] });
    groups.get(key).checks.push(check);
  }
  const rows = [...groups.values()];
  if (rows.length === 0) return;
  for (const row of rows) {
    row.checks.sort((a, b) => a[errorField] - b[errorField]);
    const [least, worst] = [row.checks[0][errorField], row.checks.at(-1)[errorField]];
    row.figure = [worst, least, worst];
  }
  const columns = [
    nameColumn,
    {
      title: "Checks",
      kind: "narrow",
      key: (row) => row.checks.length,
      cell: (row) => count(row.checks.length),
    },
    errorColumn((row) => row.figure),
    {
      title: "Worst case",
      kind: "wide",
      key: (row) => row.checks.at(-1).work,
      cell: (row) => element("small", {}, row.checks.at(-1).work),
    },
  ];
  const legend = about(
    "Against the exact version, over every check that has numbers. " +
      "The dot is the worst check, and the band reaches back to the best.",
  );
  addSection("errors", "Error by utility", legend, new Table(rows, columns, 15).nodes);
}

function addChecks(rows) {
  const reason = {
    title: "Reason",
    kind: "wide",
    key: (row) => row.reason,
    cell: (row) => row.reason && element("small", { class: "reason" }, row.reason),
  };
  const columns = [nameColumn, stateColumn, errorColumn(errorOf, absoluteError), reason];
  const legend = about(
    "The worst first. A check diverges where the original is wrong, as declared. " +
      "An original or a peer that is wrong elsewhere is only reported.",
  );
  addSection("checks", "Checks", legend, new Table(sorted(rows, gravity, 1), columns, 15).nodes);
}

function addEnvironment(facts) {
  const entry = ([name, value]) => [element("dt", {}, name), element("dd", {}, value)];
  addSection("environment", "Environment", element("dl", {}, facts.flatMap(entry)));
}

if (data.measurements.length > 0) addMeasurements(data.measurements);
if (data.trends) addTrends(data.trends);
addErrors(data.checks);
if (data.checks.length > 0) addChecks(data.checks);
if (data.environment.length > 0) addEnvironment(data.environment);
