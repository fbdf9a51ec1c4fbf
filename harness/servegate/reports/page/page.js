// Builds the sections from the data. Text reaches the document only as text nodes.

const cells = JSON.parse(document.getElementById("data").textContent);
const pickers = [];
const figures = new WeakMap();

function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) groups.set(key(item), [...(groups.get(key(item)) ?? []), item]);
  return [...groups];
}

const chunks = (items, size) =>
  Array.from({ length: Math.ceil(items.length / size) }, (_, at) => items.slice(at * size, (at + 1) * size));
const redFirst = (items) => [...items].sort((a, b) => isRed(b.verdict) - isRed(a.verdict));
const badges = (marks) => marks.map((mark) => element("span.mark", mark));
const verdict = (text) => element(`span.verdict.${isRed(text) ? "red" : text.slice(2)}`, text);
const facts = (pairs) =>
  element("dl", Object.entries(pairs).flatMap(([name, value]) => (value ? [element("dt", name), element("dd", value)] : [])));

// A chart is drawn when it comes near the screen, and a long list grows on request.

function draw(node) {
  const [traces, layout] = figures.get(node)(currentTheme(node.clientWidth));
  Plotly.react(node, traces, layout, { displayModeBar: false, responsive: true });
}

const nearby = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    nearby.unobserve(target);
    draw(target);
  }
}, { rootMargin: "300px" });

function chart(figure, height, caption) {
  const node = element("div.chart");
  node.style.height = `${height}px`;
  figures.set(node, figure);
  nearby.observe(node);
  return element("figure", caption && element("figcaption", caption), node);
}

function paged(items, step, render, name = "div") {
  const [list, more] = [element(name), element("button.more")];
  more.onclick = () => {
    list.append(...items.slice(list.children.length, list.children.length + step).map(render));
    more.textContent = `Show more (${items.length - list.children.length} left)`;
    more.hidden = list.children.length === items.length;
  };
  more.onclick();
  return [list, more];
}

function fill(id, items, build) {
  const section = document.getElementById(id);
  section.hidden = !items.length;
  if (items.length) section.append(...build(items));
}

// A section about one cell at a time, which follows the choice made in the grid.
function perCell(id, key, render) {
  fill(id, redFirst(cells.filter((cell) => cell[key])), (having) => {
    const select = element("select", having.map((cell) => element("option", `${cell.id}  ${cell.verdict}`)));
    const body = element("div");
    select.ariaLabel = "Cell";
    select.onchange = () => {
      body.querySelectorAll(".chart").forEach((node) => { nearby.unobserve(node); Plotly.purge(node); });
      body.replaceChildren(...render(having[select.selectedIndex]));
    };
    select.onchange();
    pickers.push((cell) => {
      if (!having.includes(cell)) return;
      select.selectedIndex = having.indexOf(cell);
      select.onchange();
    });
    return [select, body];
  });
}

function failure(each) {
  const block = (name, text) => text && element(name, text);
  return element("div.failure",
    element("p", verdict(each.verdict), ` ${each.tests}: `, element("b", each.cause)),
    facts({
      Fault: each.whose, Node: each.node, Evidence: block("code", each.evidence), Advice: each.advice,
      Log: block("pre.log", each.log), Artifacts: each.artifacts, Repro: block("pre.command", each.repro),
      History: each.history, Changed: block("pre", each.changed), Bisect: block("pre.command", each.bisect),
    }));
}

function processes(all) {
  const line = ([name, node, gpus, log, command]) => element("tr",
    element("th", name), element("td", node), element("td", gpus && `GPU${gpus.includes(",") ? "s" : ""} ${gpus}`),
    element("td", element("code", log)),
    element("td", command && element("details", element("summary", "Command"), element("pre.command", command))));
  return element("div.processes", element("h4", "Processes"), element("table.tests", element("tbody", all.map(line))));
}

function openCell(chip) {
  const cell = cells[chip.dataset.cell];
  const panel = document.getElementById("cell");
  document.querySelector(".chip[aria-current]")?.removeAttribute("aria-current");
  chip.setAttribute("aria-current", "true");
  const tests = (cell.tests ?? []).map(([name, state, lines, marks]) => element("tr",
    element("th", name), element("td", verdict(state)), element("td", lines.map((line) => element("p", line)), badges(marks))));
  panel.replaceChildren(
    element("h3", cell.id),
    element("p.quiet", [cell.place, cell.gpus, cell.topology].filter(Boolean).join(" · ")),
    element("p.quiet", element("code", cell.image)),
    ...(cell.failures ?? []).map(failure),
    element("table.tests", element("tbody", tests)),
    facts({
      Command: cell.command && element("pre.command", cell.command),
      Variables: cell.variables && element("pre.command", cell.variables),
    }),
    ...(cell.processes ? [processes(cell.processes)] : []),
    element("ul", (cell.notes ?? []).map((note) => element("li", note))));
  panel.hidden = false;
  for (const log of panel.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
  pickers.forEach((pick) => pick(cell));
  return panel;
}

function throughput() {
  const curves = cells.flatMap((cell) => grouped(cell.points ?? [], (point) => point.load).flatMap(([load, all]) => {
    const metric = all.some((point) => point.metrics.total_tok_s_gpu) ? "total_tok_s_gpu" : "total_tok_s";
    const points = byLevel(all.filter((point) => point.metrics[metric] && point.metrics.user_tok_s));
    return points.length ? [{ cell, load, metric, points }] : [];
  }));
  const charts = grouped(curves, ({ cell, load, metric }) => JSON.stringify([cell.model, load, metric]))
    .flatMap(([, group]) => chunks(group, SYMBOLS.length));
  const card = (group) => element("div.card",
    element("h3", `${group[0].cell.model}, ${group[0].load}`),
    chart(throughputChart(group, group[0].metric), Math.min(330, 190 + 30 * group.flatMap(({ points }) => points).length) + 16 * group.length),
    group.filter(({ points }) => marksOf(points).length)
      .map(({ cell, points }) => element("p.marks", `${cell.key} `, badges(marksOf(points)))));
  fill("throughput", charts, () => paged(charts, 4, card, "div.row.wide"));
}

const caption = (metric) =>
  metric.replace(/^(\w+)_(\w+)_ms$/, (_, statistic, name) => `${statistic} ${name.toUpperCase()}, ms`);

function sweeps() {
  const curves = cells.flatMap((cell) =>
    grouped(cell.points ?? [], (point) => JSON.stringify([cell.model, point.load, point.workload, point.unit]))
      .map(([key, points]) => ({ key, cell, points: byLevel(points) })));
  const latencies = (group) => group.flatMap(({ points }) => points.flatMap((point) => Object.entries(point.latencies)));
  // Of each latency, the statistics that something bounds, or else the median.
  const metrics = (group) => ["ttft", "tpot", "e2e"].flatMap((kind) => {
    const own = latencies(group).filter(([name]) => name.includes(kind));
    const bounded = own.filter(([, values]) => values.length > 1);
    const median = own.filter(([name]) => kind !== "e2e" && name.startsWith("median"));
    return [...new Set((bounded.length ? bounded : median).map(([name]) => name))];
  });
  const groups = grouped(curves, ({ key }) => key).map(([, group]) => group)
    .filter((group) => metrics(group).length && (group.length > 1 || latencies(group).some(([, values]) => values[1] === "objective")));
  const card = (group) => element("div.card",
    element("h3", `${group[0].cell.model}, ${group[0].points[0].load}`),
    element("div.row.wide", metrics(group).map((metric) =>
      chart(sweepChart(group, metric), 320 + 10 * Math.min(group.length, 40), caption(metric)))));
  fill("sweeps", groups, () => paged(groups, 2, card));
}

function gates(cell) {
  return grouped(cell.points, (point) => point.load).map(([load, unsorted]) => {
    const points = byLevel(unsorted);
    const shown = ([name, values]) => name.endsWith("_ms") || values.length > 1;
    const metrics = new Set(points.flatMap((point) => Object.entries(point.metrics).filter(shown).map(([name]) => name)));
    return element("div.card",
      element("h3", `${load} `, badges(marksOf(points))),
      element("div.row", [...metrics].map((metric) => chart(gateChart(points, metric), 250, caption(metric)))));
  });
}

function timelines(cell) {
  const kinds = [
    ["KV use, %", ["kv_use"], 100], ["Queue, requests", ["running", "waiting"]],
    ["Hit rate, %", ["hit_rate"], 100], ["Power, W", ["power_w"]],
  ];
  const ordered = [...cell.timelines].sort((a, b) => Boolean(b.ended) - Boolean(a.ended));
  return paged(ordered, 4, (timeline) => element("div.card",
    element("h3", `${timeline.test} `, timeline.ended && verdict(`✕ ${timeline.ended}`)),
    element("div.row", kinds.map(([caption, all, top]) => {
      const names = all.filter((name) => timeline.series[name]);
      return names.length ? chart(timelineChart(timeline, names, top), 175, caption) : null;
    }))));
}

function flips(cell) {
  const flip = ([index, lost, question, target, before, after]) => element("div.flip",
    element("p", verdict(lost ? "✕ lost" : "✓ gained"), ` #${index} ${question} `, element("span.quiet", `Expected: ${target}`)),
    element("div.row", Object.entries({ Baseline: before, "This run": after }).map(([caption, text]) =>
      element("figure", element("figcaption", caption), element("pre", text || "(empty)")))));
  return cell.flips.map((task) => element("div.card",
    element("h3", `${task.test}: ${task.lost} lost, ${task.gained} gained`), paged(task.shown, 3, flip)));
}

function ladders(cell) {
  const step = (text) => element(`span.step.${{ "✕": "red", "?": "untold" }[text.at(-1)] ?? "held"}`, text);
  const line = ([test, state, ladder]) => element("tr",
    element("th", test), element("td", verdict(state)), element("td", ladder.split(", ").map(step)));
  return [element("div.card", element("table.tests", element("tbody", cell.ladders.map(line))))];
}

function trends(cell) {
  const runs = cell.history.map(([when, node, state, image, scores, rates]) => ({ when, node, verdict: state, image, scores, rates }));
  const charts = Object.entries({ scores: "Score", rates: "Output tok/s" })
    .filter(([kind]) => runs.some((run) => Object.keys(run[kind]).length))
    .map(([kind, caption]) => chart(trendChart(runs, kind), 280, caption));
  const line = (run) => element("li", verdict(run.verdict), ` ${run.when} on ${run.node} `, element("span.quiet", run.image));
  const list = element("details", element("summary", `${runs.length} runs`), element("ul", runs.map(line).reverse()));
  list.open = !charts.length;
  return [element("div.card", element("div.row.wide", charts), list)];
}

function rows(id, items, figure, height) {
  const card = (group) => element("div.card", chart(figure(group), 90 + height * group.length));
  fill(id, items, () => paged(chunks(items, 20), 1, card));
}

throughput();
sweeps();
perCell("latency", "points", gates);
perCell("timelines", "timelines", timelines);
rows("scores", redFirst(cells.flatMap((cell) => (cell.scores ?? []).map((score) => ({ ...score, cell })))), scoreChart, innerWidth < 600 ? 66 : 48);
perCell("flips", "flips", flips);
perCell("probes", "ladders", ladders);
rows("time", cells.filter((cell) => cell.phases).sort((a, b) => phaseSeconds(b) - phaseSeconds(a)), timeChart, 30);
perCell("trends", "history", trends);

for (const section of document.querySelectorAll("section:not([hidden])")) {
  const link = element("a", section.querySelector("h2").textContent);
  link.href = `#${section.id}`;
  document.querySelector("nav").append(link);
}
const absent = [...document.querySelectorAll("section[hidden] h2")].map((title) => title.textContent.toLowerCase());
if (absent.length) document.querySelector("main").append(element("p.quiet.absent", `These results hold nothing for: ${absent.join(", ")}.`));
for (const link of document.querySelectorAll("button.link")) {
  link.onclick = () => openCell(document.querySelector(`.chip[data-cell="${link.dataset.cell}"]`)).scrollIntoView();
}
for (const chip of document.querySelectorAll(".chip")) {
  chip.onclick = () => openCell(chip).scrollIntoView({ block: "nearest" });
}
const first = document.querySelector(".chip.new") ?? document.querySelector(".chip.red") ?? document.querySelector(".chip");
if (first) openCell(first);
matchMedia("(prefers-color-scheme: dark)").onchange = () => document.querySelectorAll(".js-plotly-plot").forEach(draw);
