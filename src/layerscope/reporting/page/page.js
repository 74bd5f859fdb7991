const runs = JSON.parse(document.getElementById("plots").textContent);
const byId = (id) => document.getElementById(id);
// Plotly reads tags in its labels, and a user's label must stay text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const offer = (select, names) => select.replaceChildren(...names.map((name, i) => new Option(name, i)));
const COLOURS = ["#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc", "#ca9161", "#fbafe4", "#949494", "#ece133", "#56b4e9"];

const kinds = {
  heatmap(plot, frame) {
    const layers = plot.layers.map(plain);
    const axis = { type: "category", showgrid: false, automargin: true };
    const trace = {
      type: "heatmap", x: layers, y: layers, z: frame, zmin: 0, zmax: plot.name.startsWith("procrustes") ? Math.PI / 2 : 1,
      colorscale: "Viridis", colorbar: { thickness: 12 }, hoverongaps: false,
      hovertemplate: "%{y} and %{x}: %{z}<extra></extra>",
    };
    return [[trace], { xaxis: { ...axis }, yaxis: { ...axis }, plot_bgcolor: "#ccc" }];
  },
  points(plot, [x, y]) {
    const labels = [...new Set(plot.labels)].sort();
    const traces = labels.map((label) => {
      const own = (values) => values.filter((_, i) => plot.labels[i] === label);
      return {
        type: "scatter", mode: "markers", name: plain(label), x: own(x), y: own(y),
        text: own(plot.ids).map((id) => plain(`${id}: ${label}`)),
        hovertemplate: "%{text}<br>(%{x}, %{y})<extra></extra>",
      };
    });
    return [traces, { colorway: COLOURS, showlegend: labels.length > 1 && labels.length <= 30 }];
  },
};

const plotsOf = (kind) => runs[byId("run").value][1].filter((plot) => !kind || plot.kind === kind);
const number = (step) => Number(step.split(" ").pop()) || 0;
let steps = [];

function draw() {
  const step = steps[byId("slider").value];
  byId("step").textContent = step;
  for (const kind in kinds) {
    const plot = plotsOf(kind)[byId(`${kind}-choice`).value];
    if (!plot) continue;
    // A plot that lacks this checkpoint shows the nearest that it has, and says which.
    const gaps = plot.steps.map((own) => Math.abs(number(own) - number(step)));
    const nearest = gaps.indexOf(Math.min(...gaps));
    const [traces, layout] = kinds[kind](plot, plot.frames[nearest]);
    const shared = { title: { text: plot.steps[nearest], font: { size: 14 } }, margin: { t: 36, r: 8, b: 36, l: 36 } };
    Plotly.react(byId(kind), traces, { ...shared, ...layout }, { responsive: true, displayModeBar: false });
  }
}

function chooseRun() {
  steps = [...new Set(plotsOf().flatMap((plot) => plot.steps))].sort((a, b) => number(a) - number(b));
  Object.assign(byId("slider"), { max: steps.length - 1, value: steps.length - 1, disabled: steps.length < 2 });
  for (const kind in kinds) {
    offer(byId(`${kind}-choice`), plotsOf(kind).map((plot) => plot.name));
    byId(`${kind}-panel`).hidden = !plotsOf(kind).length;
  }
  draw();
}

offer(byId("run"), runs.map(([name]) => name));
byId("run").onchange = chooseRun;
for (const id of ["slider", "heatmap-choice", "points-choice"]) byId(id).oninput = draw;
chooseRun();
