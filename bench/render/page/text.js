// Elements and numbers. Text enters the page only as text nodes and attribute values.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child != null && child !== "" && child !== false) node.append(child);
  }
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const badge = (state, text = state) =>
  state && element("span", { class: "badge", "data-state": state }, text);

// A long name wraps after an underscore.
const breakable = (name) => name.split(/(?<=_)/).flatMap((part) => [part, element("wbr")]);

const count = (number) => number.toLocaleString("en");

function digits(value) {
  if (value > 0 && (value < 1e-3 || value >= 1e5)) return value.toExponential(1).replace(".0", "");
  return String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
}

function inUnits(value, step, units) {
  const power = Math.floor(Math.log(value * 1.0005) / Math.log(step));
  const unit = Math.max(0, Math.min(units.length - 1, power));
  return `${digits(value / step ** unit)} ${units[unit]}`;
}

const asTime = (seconds) => inUnits(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const asBytes = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const asRatio = (ratio) => `${digits(ratio)}×`;
const asShare = (share) => `${digits(share * 100)}%`;

function asChange(ratio) {
  const percent = Math.round(Math.abs(ratio - 1) * 100);
  return percent === 0 ? "0%" : `${ratio > 1 ? "+" : "−"}${digits(percent)}%`;
}
