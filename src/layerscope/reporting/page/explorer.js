const RUNS = JSON.parse(byId("runs").textContent);
// The columns that tell apart rows of one layer and checkpoint. Each gets a menu if it varies.
const FACETS = ["statistic", "pooling", "seed", "seed_b", "control", "checkpoint_b", "rank", "head", "samples", "distance", "example"];
const SHOWN = ["run_a", "run_b", "checkpoint", "layer", "layer_a", "layer_b", "shots", "row", "column", "sample_id", "label", "x", "value", "y", "low", "high", "chance", "note"];
const COLOURS = ["#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc", "#ca9161", "#fbafe4", "#949494", "#ece133", "#56b4e9"];
const ROWS_AT_ONCE = 200;

// Plotly reads tags in its labels, and a user's label must stay text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const distinct = (rows, column) => [...new Set(rows.map((row) => row[column] ?? ""))];
const numbers = (rows, column) => rows.map((row) => (row[column] ? Number(row[column]) : null));
const has = (rows, column) => rows.some((row) => row[column]);
const rounded = (text) => String(Number(Number(text).toPrecision(3)));
const element = (tag, ...children) => {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
};

const sides = () => RUNS[byId("run").value][2];

function parsed(text) {
  const lines = [[]];
  for (const [, quoted, bare, end] of text.matchAll(/(?:"((?:[^"]|"")*)"|([^,\n]*))(,|\n)/g)) {
    lines.at(-1).push((quoted?.replaceAll('""', '"') ?? bare).replace(/^'(?='*[=+\-@\t\r])/, ""));
    if (end === "\n") lines.push([]);
  }
  const [names, ...rows] = lines.slice(0, -1);
  return rows.map((cells) => Object.fromEntries(names.map((name, i) => [name, cells[i]])));
}

function hover(row) {
  const named = (layer, run) => (layer && run ? `${layer} of ${run}` : layer);
  const [a, b] = row.run_a ? [row.run_a, row.run_b] : sides();
  const place = [row.layer, named(row.layer_a, a), named(row.layer_b, b)].filter(Boolean).join(" and ");
  const parts = [`${place}${place && ": "}${row.value ? rounded(row.value) : "undefined"}`];
  if (row.low) parts.push(`95% interval ${rounded(row.low)} to ${rounded(row.high)}`);
  if (row.chance) parts.push(`chance ${rounded(row.chance)}`);
  return [...parts, row.note].filter(Boolean).map(plain).join("<br>");
}

function heatmap(rows) {
  const [down, across] = has(rows, "run_a") ? ["run_a", "run_b"] : ["layer_a", "layer_b"];
  const [y, x] = [down, across].map((column) => distinct(rows, column));
  const grid = (fill) => y.map(() => x.map(() => fill));
  const [z, text] = [grid(null), grid("not measured")];
  for (const row of rows) {
    const [i, j] = [y.indexOf(row[down]), x.indexOf(row[across])];
    [z[i][j], text[i][j]] = [row.value ? Number(row.value) : null, hover(row)];
  }
  const isShare = z.flat().every((value) => value === null || (value >= 0 && value <= 1));
  const scale = { colorscale: "Viridis", colorbar: { thickness: 12 }, ...(isShare && { zmin: 0, zmax: 1 }) };
  const title = (side) => (down === "run_a" ? "Run" : ["Layer", sides()[side]].filter(Boolean).join(" of "));
  const axis = (side) => ({ type: "category", showgrid: false, automargin: true, title: { text: title(side) } });
  const trace = { type: "heatmap", x: x.map(plain), y: y.map(plain), z, text, hovertemplate: "%{text}<extra></extra>", ...scale };
  return [[trace], { xaxis: axis(1), yaxis: axis(0), plot_bgcolor: "#ccc" }];
}

function points(rows) {
  const labels = distinct(rows, "label").sort();
  const traces = labels.map((label) => {
    const own = rows.filter((row) => (row.label ?? "") === label);
    const text = own.map((row) => plain([row.sample_id, label].filter(Boolean).join(": ")));
    return { type: "scatter", mode: "markers", name: plain(label), uid: `label${labels.indexOf(label)}`, x: numbers(own, "value"), y: numbers(own, "y"), text, hovertemplate: "%{text}<br>(%{x}, %{y})<extra></extra>" };
  });
  return [traces, { showlegend: labels.length > 1 && labels.length <= 30, legend: { orientation: "h" } }];
}

function curve(rows) {
  const along = ["column", "x", "shots", "layer", "checkpoint"].find((column) => has(rows, column));
  const x = along === "layer" ? rows.map((row) => plain(row.layer)) : numbers(rows, along);
  const reach = (end, sign) => rows.map((row) => (row[end] ? sign * (row[end] - row.value) : 0));
  const error_y = { array: reach("high", 1), arrayminus: reach("low", -1), thickness: 1, width: 0 };
  const mode = new Set(x).size < x.length ? "markers" : "lines+markers";
  const traces = [{ type: "scatter", mode, name: plain(rows[0].statistic), x, y: numbers(rows, "value"), error_y, text: rows.map(hover), hovertemplate: "%{text}<extra></extra>" }];
  // A chance level far off would flatten the values. A click on the legend shows it.
  const ends = ["value", "low", "high"].flatMap((end) => numbers(rows, end)).filter((each) => each !== null);
  const [least, most] = [Math.min(...ends), Math.max(...ends)];
  const isNear = numbers(rows, "chance").every((level) => level === null || Math.abs(level - (least + most) / 2) < most - least);
  if (has(rows, "chance")) traces.push({ type: "scatter", mode: "lines", name: "chance", visible: isNear || "legendonly", x, y: numbers(rows, "chance"), line: { dash: "dot", color: "#666" }, hoverinfo: "skip" });
  const xaxis = { title: { text: along }, automargin: true, ...(along === "layer" && { type: "category" }) };
  return [traces, { xaxis, yaxis: { title: { text: plain(rows[0].statistic) } }, showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom" } }];
}

// Keeps the present choice if the new menu has it too.
function offer(select, values, names = values) {
  const chosen = select.selectedOptions[0]?.text;
  select.replaceChildren(...values.map((value, i) => new Option(names[i] || "none", value)));
  select.selectedIndex = Math.max([...select.options].findIndex((option) => option.text === chosen), 0);
}

function narrowed(rows, column) {
  const values = distinct(rows, column);
  const select = byId(`by-${column}`);
  offer(select, values);
  select.parentElement.hidden = values.length < 2;
  return rows.filter((row) => (row[column] ?? "") === select.value);
}

let checkpoints = [];
let wanted = Infinity;

function atCheckpoint(rows) {
  const isOverTime = !["layer", "layer_a", "shots", "x"].some((column) => has(rows, column));
  checkpoints = isOverTime || !has(rows, "checkpoint") ? [] : distinct(rows, "checkpoint").map(Number).sort((a, b) => a - b);
  byId("time").hidden = !checkpoints.length;
  if (!checkpoints.length) return rows;
  const place = Math.max(checkpoints.findLastIndex((number) => number <= wanted), 0);
  Object.assign(byId("slider"), { max: checkpoints.length - 1, value: place, disabled: checkpoints.length < 2 });
  byId("step").textContent = `${rows[0].unit} ${checkpoints[place]}`;
  return rows.filter((row) => Number(row.checkpoint) === checkpoints[place]);
}

function list(rows, count = ROWS_AT_ONCE) {
  const columns = SHOWN.filter((column) => has(rows, column));
  const line = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  const lines = rows.toSorted((a, b) => !a.value - !b.value).slice(0, count).map((row) => line("td", columns.map((column) => row[column])));
  byId("rows").replaceChildren(line("th", columns), ...lines);
  Object.assign(byId("more"), { hidden: rows.length <= count, onclick: () => list(rows, 5 * count) });
}

function explain(rows, path) {
  const missing = rows.filter((row) => !row.value);
  const notes = distinct(missing, "note").map((note) => `${missing.filter((row) => row.note === note).length} not shown: ${note}.`);
  const whole = TABLES[path].omission && `${TABLES[path].omission} All are in ${path}.`;
  byId("omissions").replaceChildren(...[...notes.slice(0, 8), whole].filter(Boolean).map((note) => element("li", note)));
}

const loaded = {};
const library = unpacked(byId("plotly").textContent).then((code) => document.head.append(element("script", code)));

async function draw() {
  const paths = RUNS[byId("run").value][1];
  offer(byId("table"), paths, paths.map((path) => path.match(/([^/]*)\.csv$/)[1]));
  const path = byId("table").value;
  let [rows] = await Promise.all([(loaded[path] ??= unpacked(TABLES[path].csv).then(parsed)), library]);
  if (path !== byId("table").value) return;
  for (const column of FACETS) rows = narrowed(rows, column);
  const isCloud = has(rows, "y");
  byId("by-layer").parentElement.hidden = true;
  rows = atCheckpoint(isCloud ? narrowed(rows, "layer") : rows);
  const [traces, layout] = (isCloud ? points : has(rows, "layer_a") ? heatmap : curve)(rows);
  const shared = {
    colorway: COLOURS,
    margin: { t: 36, r: 8, b: 36, l: 48 },
    // Zoom and hidden labels last until another plot is chosen. On a touch screen, a swipe scrolls.
    uirevision: [...byId("controls").querySelectorAll("select")].map((select) => select.value).join(),
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  list(rows);
  explain(rows, path);
  await Plotly.react(byId("plot"), traces, { ...shared, ...layout }, { responsive: true, displayModeBar: false });
  byId("plot").dataset.shows = `${path} ${rows[0].statistic} ${rows[0].checkpoint}`;
}

for (const column of [...FACETS, "layer"]) {
  const name = column[0].toUpperCase() + column.slice(1).replace("_b", " B");
  byId("facets").append(element("label", `${name} `, Object.assign(element("select"), { id: `by-${column}` })));
}
offer(byId("run"), [...RUNS.keys()], RUNS.map(([name]) => name));
byId("slider").addEventListener("input", () => (wanted = checkpoints[byId("slider").value]));
byId("controls").addEventListener("input", draw);
addEventListener("pageshow", draw);
