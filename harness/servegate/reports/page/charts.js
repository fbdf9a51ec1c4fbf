"use strict";
// Each chart is a function of the theme that gives Plotly's traces and layout.

const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon", "cross"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const PHASES = {
  pull: ["pull", "build", "install"],
  download: ["download"],
  start: ["rehearse", "start"],
  accuracy: ["accuracy"],
  perf: ["perf", "offload", "profile"],
  stop: ["stop"],
  wait: ["wait"],
  other: ["preflight", "check", "custom"],
};
const BELOW_LEGEND = { l: 8, r: 12, t: 30, b: 8 };
const PATTERNS = ["/", ".", "", "\\", "x", "|", "-", "+"];

// Plotly reads some HTML in its labels, links included.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hover = (lines) => lines.filter(Boolean).map(plain).join("<br>");
const isRed = (verdict) => verdict.startsWith("✕");
const marked = (name, marks) => [name, ...marks.map((mark) => `[${mark}]`)].join(" ");
const clipped = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const marksOf = (points) => [...new Set(points.flatMap((point) => point.marks))];
const byLevel = (points) => [...points].sort((a, b) => a.level - b.level);

function currentTheme(width) {
  const style = getComputedStyle(document.documentElement);
  const get = (name) => style.getPropertyValue(`--${name}`).trim();
  const colours = Object.fromEntries(["ink", "quiet", "line", "card", "red"].map((name) => [name, get(name)]));
  return { ...colours, series: get("series").split(" "), narrow: width < 520 };
}

function frame(theme, x, y, rest = {}) {
  const axis = ({ title, ...own }) => ({
    gridcolor: theme.line, linecolor: theme.line, zeroline: false, automargin: true, fixedrange: true,
    title: { text: title, standoff: 8 }, ...own,
  });
  return {
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12, color: theme.quiet },
    margin: { l: 8, r: 12, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", font: { color: theme.ink }, traceorder: "normal" },
    hovermode: "closest",
    hoverlabel: { bgcolor: theme.card, bordercolor: theme.quiet, font: { color: theme.ink }, align: "left" },
    xaxis: axis(x), yaxis: axis(y), ...rest,
  };
}

// Colour, dash and symbol all differ, so that no line is told apart by colour alone.
function curve(theme, at, own) {
  const color = theme.series[at % theme.series.length];
  return {
    mode: "lines+markers", line: { color, width: 2, dash: DASHES[at % DASHES.length] },
    marker: { color, size: 8, symbol: SYMBOLS[at % SYMBOLS.length] }, ...own,
  };
}

function failures(theme, x, y, name) {
  const marker = { symbol: "x-thin", size: 14, line: { color: theme.red, width: 2.5 } };
  return x.length ? [{ x, y, name, mode: "markers", marker, hoverinfo: "skip" }] : [];
}

const throughputChart = (curves, metric) => (theme) => {
  const x = (point) => point.metrics.user_tok_s[0];
  const y = (point) => point.metrics[metric][0];
  const traces = curves.map(({ cell, points }, at) => {
    const tier = cell.tier === "none" ? "" : cell.tier;
    const parts = [cell.key.includes(cell.backend) ? "" : cell.backend, tier].filter(Boolean).join(", ");
    return curve(theme, at, {
      name: plain(marked(parts ? `${cell.key} (${parts})` : cell.key, marksOf(points))),
      x: points.map(x), y: points.map(y), mode: "lines+markers+text", cliponaxis: false,
      // Sides alternate, as a server that does not scale puts two points in one place.
      text: points.map((point) => `${point.unit[0]}${point.level}`), textfont: { size: 11 },
      textposition: points.map((_, place) => (place % 2 ? "bottom left" : "top right")),
      hoverinfo: "text",
      hovertext: points.map((point) => hover([
        `${cell.id}, ${point.unit} ${point.level}`, `${y(point)} ${metric}`, `${x(point)} tok/s per user`,
        marked(point.verdict, point.marks),
      ])),
    });
  });
  const red = curves.flatMap(({ points }) => points.filter((point) => isRed(point.verdict)));
  traces.push(...failures(theme, red.map(x), red.map(y), "red point"));
  const title = metric === "total_tok_s" ? "total tok/s (no GPU)" : "total tok/s per GPU";
  const range = (side) => [0, 1.15 * Math.max(...curves.flatMap(({ points }) => points.map(side)))];
  return [traces, frame(theme, { title: "tok/s per user", range: range(x) }, { title, range: range(y) }, { showlegend: true })];
};

function loadAxis(points) {
  const ticks = [...new Set(byLevel(points).map((point) => point.level))];
  const range = [Math.log10(ticks[0] / 1.4), Math.log10(ticks.at(-1) * 1.4)];
  return { title: points[0].unit === "rate" ? "requests a second" : "concurrency", type: "log", tickvals: ticks, range };
}

const sweepChart = (curves, metric) => (theme) => {
  const having = (points) => points.filter((point) => point.latencies[metric]);
  const [x, y] = [(point) => point.level, (point) => point.latencies[metric][0]];
  const traces = curves.map(({ cell, points }, at) => curve(theme, at, {
    name: plain(marked(cell.key, marksOf(points).filter((mark) => mark === "forced acceptance"))),
    x: having(points).map(x), y: having(points).map(y), hoverinfo: "text",
    hovertext: having(points).map((point) => hover([
      `${cell.id}, ${point.unit} ${point.level}`, `${y(point)} ${metric}`, marked(point.verdict, point.marks),
    ])),
  }));
  const all = having(curves.flatMap(({ points }) => points));
  const axis = loadAxis(curves.flatMap(({ points }) => points));
  const bounded = all.filter((point) => point.latencies[metric].length > 1);
  for (const [name, points] of grouped(bounded, (point) => `${point.latencies[metric].slice(1).join(" ")} ms`)) {
    // One that holds at only some loads spans only those.
    const ends = (points.length === all.length ? axis : loadAxis(points)).range.map((end) => 10 ** end);
    const line = { color: theme.red, dash: name.startsWith("objective") ? "dash" : "dot", width: 1.5 };
    traces.push({ name, x: ends, y: ends.map(() => points[0].latencies[metric][2]), mode: "lines", line, hoverinfo: "skip" });
  }
  const red = all.filter((point) => isRed(point.verdict) || point.marks.includes("overloaded"));
  traces.push(...failures(theme, red.map(x), red.map(y), "red or overloaded"));
  // Past its capacity a server's latency would flatten every other line.
  const values = traces.flatMap((trace) => trace.y);
  const scale = Math.max(...values) > 20 * Math.min(...values) ? { type: "log", dtick: "D2", tickformat: ",~g" } : { rangemode: "tozero" };
  return [traces, frame(theme, axis, scale, { showlegend: true })];
};

const gateChart = (points, metric) => (theme) => {
  const having = (at) => points.filter((point) => point.metrics[metric]?.[at] != null);
  const series = (at, own = having(at)) => ({
    x: own.map((point) => point.level), y: own.map((point) => point.metrics[metric][at]),
  });
  const dash = (color) => ({ symbol: "line-ew", size: 16, line: { color, width: 2 } });
  const traces = [];
  if (having(3).length) {
    const [base, edge] = [series(2, having(3)), series(3)];
    // A lone point still needs some width.
    const x = base.x.length > 1 ? base.x : [base.x[0] / 1.1, base.x[0] * 1.1];
    const widened = (y) => (y.length > 1 ? y : [y[0], y[0]]);
    traces.push({
      name: "baseline's band", x: [...x, ...[...x].reverse()], y: [...widened(base.y), ...widened(edge.y).reverse()],
      mode: "lines", fill: "toself", fillcolor: `${theme.quiet}55`, line: { width: 0 }, hoverinfo: "skip",
    });
  }
  if (having(1).length) {
    const line = { color: theme.red, dash: "dash", width: 1.5 };
    traces.push({ name: "threshold", ...series(1), mode: "lines+markers", line, marker: dash(theme.red) });
  }
  traces.push(curve(theme, 0, { name: "measured", ...series(0) }));
  return [traces, frame(theme, loadAxis(points), { rangemode: "tozero" }, { showlegend: traces.length > 1, hovermode: "x unified", margin: BELOW_LEGEND })];
};

const timelineChart = (timeline, names, top) => (theme) => {
  const { seconds, series, ended } = timeline;
  const mode = seconds.length > 3 ? "lines" : "lines+markers";
  const traces = names.map((name, at) => curve(theme, at, { name, x: seconds, y: series[name], mode, connectgaps: true }));
  const end = seconds.at(-1);
  const line = { color: theme.red, width: 2, dash: "dot" };
  const crash = ended && {
    shapes: [{ type: "line", x0: end, x1: end, yref: "paper", y0: 0, y1: 1, line }],
    annotations: [{
      x: end, y: 0, yref: "paper", xanchor: "right", yanchor: "bottom", showarrow: false,
      text: `✕ ${plain(ended)}`, font: { color: theme.red }, bgcolor: theme.card,
    }],
  };
  const y = top ? { range: [0, top * 1.04] } : { rangemode: "tozero" };
  const rest = { showlegend: names.length > 1, hovermode: "x unified", margin: BELOW_LEGEND, ...crash };
  return [traces, frame(theme, { ticksuffix: " s", range: [0, (end || 1) * 1.03], nticks: 5 }, y, rest)];
};

// Rows are placed by number, as two may have the same label.
function rowAxis(theme, labels) {
  const ticktext = labels.map((lines) => lines.map((line) => plain(clipped(line, theme.narrow ? 22 : 60))).join("<br>"));
  return {
    tickvals: labels.map((_, at) => at), ticktext, range: [labels.length - 0.5, -0.5],
    tickfont: { color: theme.ink }, ticklabelstandoff: 8, showgrid: false,
  };
}

const scoreChart = (scores) => (theme) => {
  const y = scores.map((_, at) => at);
  const reach = (side) => scores.map((each) => (each.interval ? Math.abs(each.interval[side] - each.score) : 0));
  const traces = [{
    name: "score", x: scores.map((each) => each.score), y, mode: "markers", hoverinfo: "text",
    hovertext: scores.map((each) => hover([
      `${each.label}${each.interval ? ` (${each.interval.join(" to ")})` : ""}`, each.extent, marked(each.verdict, each.marks),
    ])),
    marker: { size: 10, color: theme.series[0] },
    error_x: { array: reach(1), arrayminus: reach(0), color: theme.series[0], thickness: 2, width: 4 },
  }];
  const gates = {
    limit: ["threshold", { symbol: "line-ns", size: 18, line: { color: theme.red, width: 2.5 } }],
    baseline: ["baseline", { symbol: "diamond-open", size: 12, color: theme.ink }],
  };
  for (const [key, [name, marker]] of Object.entries(gates)) {
    const x = scores.map((each) => each[key]);
    if (x.some((value) => value != null)) traces.push({ name, x, y, mode: "markers", marker, hoverinfo: "x+name" });
  }
  const labels = scores.map((each) => {
    const parts = [each.cell.id, each.test, marked(`${each.label} ${each.verdict}`, each.marks)];
    return theme.narrow ? parts : [parts.slice(0, 2).join(" "), parts[2]];
  });
  return [traces, frame(theme, {}, { ...rowAxis(theme, labels), showgrid: true }, { showlegend: traces.length > 1 })];
};

const phaseSeconds = (cell, names = Object.values(PHASES).flat()) =>
  names.reduce((sum, name) => sum + (cell.phases[name] ?? 0), 0);

const timeChart = (cells) => (theme) => {
  const [unit, title] = phaseSeconds(cells[0]) > 300 ? [60, "minutes"] : [1, "seconds"];
  const traces = Object.entries(PHASES).map(([name, parts], at) => ({
    name, type: "bar", orientation: "h", y: cells.map((_, row) => row), hoverinfo: "text",
    x: cells.map((cell) => phaseSeconds(cell, parts) / unit),
    hovertext: cells.map((cell) => hover(parts.map((part) => cell.phases[part] && `${part} ${cell.phases[part]} s`))),
    marker: {
      color: theme.series[at], line: { color: theme.card, width: 1 },
      pattern: { shape: PATTERNS[at], fillmode: "overlay", fgcolor: theme.card, fgopacity: 0.6, size: 7, solidity: 0.2 },
    },
  })).filter((trace) => trace.x.some(Boolean));
  const rest = { barmode: "stack", bargap: 0.3, showlegend: true };
  return [traces, frame(theme, { title }, rowAxis(theme, cells.map((cell) => [cell.id])), rest)];
};

const trendChart = (runs, kind) => (theme) => {
  const tests = [...new Set(runs.flatMap((run) => Object.keys(run[kind])))];
  const traces = tests.map((test, at) => curve(theme, at, {
    name: plain(test), x: runs.map((run) => run.when), y: runs.map((run) => run[kind][test] ?? null),
    connectgaps: true, hoverinfo: "text",
    hovertext: runs.map((run) => hover([`${test}: ${run[kind][test]}`, run.when, run.node, run.image, run.verdict])),
  }));
  // A run that crashed has no figure, so red runs are marked on a scale of their own.
  const red = runs.filter((run) => isRed(run.verdict));
  const crosses = failures(theme, red.map((run) => run.when), red.map(() => 0.05), "red run");
  traces.push(...crosses.map((trace) => ({ ...trace, yaxis: "y2" })));
  const rest = { showlegend: true, yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } };
  // Two points either way, so that one changed answer does not look like a cliff.
  const values = runs.flatMap((run) => Object.values(run[kind]));
  const y = kind === "rates" ? { rangemode: "tozero" } : { range: [Math.min(...values) - 0.02, Math.max(...values) + 0.02] };
  return [traces, frame(theme, { type: "date", nticks: 6 }, y, rest)];
};
