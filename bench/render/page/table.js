// A table that can be filtered and sorted. Only the rows in view are in the document.
//
// A column has a `title`, a `key` of a row to sort by (null sorts last), a `cell` to draw from a
// row, and perhaps a `kind` for the style sheet and an `axis`.

const collator = new Intl.Collator("en", { numeric: true });

function sorted(rows, key, direction) {
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  return rows
    .map((row) => [key(row), row])
    .sort(([a], [b]) =>
      a == null || b == null ? (a == null) - (b == null) : direction * compare(a, b),
    )
    .map(([, row]) => row);
}

const searchable = ({ id, utility, work, contender, reason }) =>
  [id, utility, work, contender, reason].join(" ").toLowerCase();

// A menu of the values that one field takes. It is hidden if there is nothing to choose.
function menuOf(rows, field, label) {
  const values = [...new Set(rows.map((row) => row[field]))].filter(Boolean).sort();
  const options = values.map((value) => element("option", { value }, value));
  const any = element("option", { value: "" }, `any ${label}`);
  const menu = element("select", { name: field, "aria-label": label }, any, options);
  menu.hidden = values.length === 0;
  return menu;
}

class Table {
  constructor(rows, columns, pageRows) {
    Object.assign(this, { rows, columns, pageRows });
    this.search = element("input", {
      type: "search",
      placeholder: "Filter by name",
      "aria-label": "Filter by name",
    });
    this.menus = [menuOf(rows, "contender", "contender"), menuOf(rows, "state", "result")];
    this.order = this.orderMenu();
    this.status = element("output");
    this.headers = columns.map((column, index) => this.header(column, index));
    this.body = element("tbody");
    this.more = element("button", { class: "more" });
    this.more.addEventListener("click", () => this.showMore());

    const controls = [this.search, ...this.menus, this.order];
    for (const control of controls) control.addEventListener("input", () => this.refresh());
    this.nodes = [
      element("div", { class: "controls" }, controls, this.status),
      element("table", {}, element("thead", {}, element("tr", {}, this.headers)), this.body),
      this.more,
    ];
    this.refresh();
  }

  // Its value, "column,direction", is the table's order, whether or not the menu is in view.
  orderMenu() {
    const options = this.columns.flatMap(({ title }, index) => [
      element("option", { value: `${index},1` }, `${title} ↑`),
      element("option", { value: `${index},-1` }, `${title} ↓`),
    ]);
    const none = element("option", { value: "" }, "default order");
    return element("select", { class: "order", "aria-label": "Sort by" }, none, options);
  }

  header(column, index) {
    const button = element("button", {}, column.title);
    button.addEventListener("click", () => {
      const cycle = [`${index},1`, `${index},-1`, ""];
      this.order.value = cycle[cycle.indexOf(this.order.value) + 1] ?? cycle[0];
      this.refresh();
    });
    return element("th", { scope: "col", class: column.kind }, button, column.axis);
  }

  refresh() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const chosen = this.menus.filter((menu) => menu.value).map(({ name, value }) => [name, value]);
    this.matches = this.rows.filter((row) => {
      row.text ??= searchable(row);
      return (
        chosen.every(([field, value]) => row[field] === value) &&
        words.every((word) => row.text.includes(word))
      );
    });

    for (const header of this.headers) header.removeAttribute("aria-sort");
    if (this.order.value) {
      const [index, direction] = this.order.value.split(",").map(Number);
      this.matches = sorted(this.matches, this.columns[index].key, direction);
      this.headers[index].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    }
    const [some, all] = [count(this.matches.length), count(this.rows.length)];
    const total = `${all} ${all === "1" ? "row" : "rows"}`;
    this.status.value = some === all ? total : `${some} of ${total}`;
    this.body.replaceChildren();
    this.showMore();
  }

  // Each click doubles the rows in view, so that the last of thousands is a few clicks away.
  showMore() {
    const from = this.body.rows.length;
    const to = Math.min(this.matches.length, Math.max(this.pageRows, 2 * from));
    for (let index = from; index < to; index++) this.body.append(this.line(index));
    const left = this.matches.length - to;
    this.more.hidden = left === 0;
    this.more.textContent = `Show ${count(Math.min(to, left))} more of ${count(left)}`;
  }

  line(index) {
    const [row, above] = [this.matches[index], this.matches[index - 1]];
    const cells = this.columns.map(({ title, kind, cell }) =>
      element("td", { class: kind, "data-label": title }, cell(row)),
    );
    const attributes = {
      class: row.utility === above?.utility && row.work === above?.work ? null : "first",
      "data-id": row.id,
      "data-series": row.contender.startsWith("candidate") ? "candidate" : row.contender,
    };
    return element("tr", attributes, cells);
  }
}
