// Filters the page, and shows the table of all results a page at a time. Text is only ever set as text.
"use strict";

const PAGE_ROWS = 50;
const FAILURES = new Set(["wrong", "error", "crash", "hang", "oom", "misfit", "regression"]);
const TONES = { pass: "good", warning: "warn", unknown: "unsure" };
// The layout of a row, as rows.py writes it.
const [KIND, BACKEND, DEVICE, OP, STATUS, CAUSE, CLOCK, CASE, MESSAGE, METRICS] = Array(10).keys();

const byId = (id) => document.getElementById(id);
const { words, rows } = JSON.parse(byId("rows").textContent);
const filters = byId("filters");
const view = { matches: rows, page: 0, column: null, descending: false };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const figure = (value) => value.toLocaleString("en", Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
const duration = (us) => (us >= 1e6 ? `${figure(us / 1e6)} s` : us >= 1e3 ? `${figure(us / 1e3)} ms` : `${figure(us)} us`);

function metricColumn(title, names, spell) {
  const wanted = names.map((name) => words.indexOf(name)).filter((word) => word >= 0);
  const value = (row) => {
    for (const word of wanted) {
      for (let at = METRICS; at < row.length; at += 2) if (row[at] === word) return row[at + 1];
    }
  };
  const cell = (row) => (value(row) === undefined ? [] : [spell(value(row))]);
  return wanted.length ? [{ title, className: "figure", value, cell }] : [];
}

function caseCell(row) {
  const facts = element("dl");
  const add = (name, value) => value !== "" && facts.append(element("dt", "", name), element("dd", "", value));
  for (const [name, at] of [["device", DEVICE], ["cause", CAUSE], ["clock", CLOCK]]) add(name, words[row[at]]);
  for (let at = METRICS; at < row.length; at += 2) add(words[row[at]], String(row[at + 1]));
  const name = element("summary", "", element("code", "", row[CASE] || words[row[OP]] || words[row[DEVICE]] || words[row[KIND]]));
  const message = element("small", "", row[MESSAGE]);
  return words[row[STATUS]] === "pass" ? [element("details", "", name, message, facts)] : [element("details", "", name, facts), message];
}

function statusCell(row) {
  const status = words[row[STATUS]];
  return [element("span", `badge ${FAILURES.has(status) ? "bad" : TONES[status] ?? "none"}`, status)];
}

const wordColumn = (title, at) => ({ title, value: (row) => words[row[at]], cell: (row) => [words[row[at]]] });
const columns = [
  { ...wordColumn("Status", STATUS), cell: statusCell },
  { title: "Case", className: "wide", value: (row) => row[CASE], cell: caseCell },
  wordColumn("Backend", BACKEND),
  wordColumn("Kind", KIND),
  ...metricColumn("Error / bound", ["error_over_bound"], figure),
  ...metricColumn("Time", ["device_us", "wall_us"], duration),
  ...metricColumn("TFLOP/s", ["tflop_s"], figure),
  ...metricColumn("GB/s", ["gb_s"], figure),
  ...metricColumn("Of ceiling", ["ceiling_share"], (share) => `${figure(100 * share)}%`),
  ...metricColumn("Decode tok/s", ["decode_tok_s"], figure),
  ...metricColumn("Change", ["change_percent"], (percent) => `${percent > 0 ? "+" : ""}${percent.toFixed(1)}%`),
];

function drawTable() {
  const start = view.page * PAGE_ROWS;
  const shown = view.matches.slice(start, start + PAGE_ROWS);
  const line = (row) => element("tr", "", ...columns.map((column) => element("td", column.className, ...column.cell(row))));
  byId("table").tBodies[0].replaceChildren(...shown.map(line));
  const count = view.matches.length.toLocaleString("en");
  byId("matching").textContent = view.matches.length === rows.length ? count : `${count} of ${rows.length.toLocaleString("en")}`;
  byId("place").textContent = shown.length ? `${start + 1} to ${start + shown.length} of ${count}` : "Nothing matches";
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = start + PAGE_ROWS >= view.matches.length;
}

// Failures come first until a column is chosen. Rows without a value come last either way.
function sorted(matches) {
  const value = view.column?.value ?? ((row) => (FAILURES.has(words[row[STATUS]]) ? 0 : 1));
  const sign = view.descending ? -1 : 1;
  const keyed = matches.map((row) => [value(row), row]);
  keyed.sort(([a], [b]) => (a === undefined) - (b === undefined) || sign * ((a > b) - (a < b)));
  return keyed.map(([, row]) => row);
}

function applyFilters() {
  const { backend, op, kind, status, text } = Object.fromEntries(new FormData(filters));
  const terms = text.toLowerCase().split(/\s+/).filter(Boolean);
  const fits = (wanted, found) => !wanted || found === undefined || found === wanted;
  const fitsAll = (facets) =>
    fits(backend, facets.backend) && fits(op, facets.op) && fits(kind, facets.kind) &&
    (fits(status, facets.status) || (status === "failed" && FAILURES.has(facets.status)));
  const mentions = (content) => terms.every((term) => content.toLowerCase().includes(term));
  for (const item of document.querySelectorAll("[data-backend], [data-op], [data-status]")) {
    item.toggleAttribute("hidden", !(fitsAll(item.dataset) && (!item.dataset.status || mentions(item.textContent))));
  }
  const matches = rows.filter(
    (row) =>
      fitsAll({ backend: words[row[BACKEND]], op: words[row[OP]], kind: words[row[KIND]], status: words[row[STATUS]] }) &&
      (!terms.length || mentions([...row.slice(0, CASE).map((word) => words[word]), row[CASE], row[MESSAGE]].join(" "))),
  );
  Object.assign(view, { matches: sorted(matches), page: 0 });
  drawTable();
}

function heading(column) {
  const cell = element("th", column.className, element("button", "", column.title));
  cell.addEventListener("click", () => {
    Object.assign(view, { descending: view.column === column ? !view.descending : column.className === "figure", column });
    for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    applyFilters();
  });
  return cell;
}

function pick({ pickBackend = "", pickOp = "", pickKind = "", pickStatus = "" }) {
  const wanted = { backend: pickBackend, op: pickOp, kind: pickKind, status: pickStatus, text: "" };
  for (const [name, value] of Object.entries(wanted)) filters.elements[name].value = value;
  applyFilters();
}

byId("table").tHead.append(element("tr", "", ...columns.map(heading)));
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => {
    view.page += step;
    drawTable();
  });
}
for (const link of document.querySelectorAll("[data-pick], [data-pick-op], [data-pick-kind], [data-pick-status]")) {
  link.addEventListener("click", () => pick(link.dataset));
}
for (const zoom of document.querySelectorAll(".zoom")) {
  const frame = zoom.closest(".trace").querySelector(".view");
  zoom.addEventListener("input", () => {
    const middle = (frame.scrollLeft + frame.clientWidth / 2) / frame.scrollWidth;
    frame.firstElementChild.style.width = `${100 * 2 ** zoom.value}%`;
    frame.scrollLeft = middle * frame.scrollWidth - frame.clientWidth / 2;
  });
}
filters.addEventListener("input", applyFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("reset", () => pick({}));
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
});
document.documentElement.classList.add("live");
applyFilters();
