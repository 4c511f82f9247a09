// Draws the report from the JSON that page.py embeds. Text enters the page only as text nodes, through `element`, or
// through `forPlotly`, because plotly.js reads some HTML in its labels.
"use strict";

const runs = JSON.parse(document.getElementById("runs").textContent);
const COLOURS = ["#2563c9", "#e0761a", "#1f9150", "#cf3b3b", "#8456c4", "#8a5a44", "#d1549f", "#17a2b0", "#9a9a1c", "#555e6b"];
const CASES_AT_ONCE = 10;
const colourOf = (run) => COLOURS[runs.indexOf(run) % COLOURS.length];
const hiddenRuns = new Set();

// ---- Building blocks

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...present(children));
  return made;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const div = (className, ...children) => element("div", { className }, children);
const quiet = (...children) => element("span", { className: "quiet" }, children);
const heading = (level, ...children) => element(`h${level}`, {}, children);
const fill = (id, ...children) => document.getElementById(id).replaceChildren(...present(children));
const unique = (items) => [...new Set(items)];
const inWords = (name) => name.replaceAll("_", " ");
const forPlotly = (text) => String(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function table(header, rows, className = "") {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return div("scrolls", element("table", { className }, row("th", header), rows.map((cells) => row("td", cells))));
}

function choice(title, names, onChange, selectedIndex = 0) {
  const select = element("select", { onchange: () => onChange(select.selectedIndex) }, names.map((name) => element("option", {}, name)));
  select.selectedIndex = selectedIndex;
  return names.length > 1 && element("label", {}, `${title} `, select);
}

function number(value) {
  if (typeof value !== "number") return value === null || value === undefined ? "-" : String(value);
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(Math.abs(value) < 1 ? 3 : 4)));
}

function figure({ value, low, high, is_percentage }, isDifference = false) {
  const shown = (one) => (isDifference && one > 0 ? "+" : "") + (is_percentage && one !== null ? `${(100 * one).toFixed(1)}%` : number(one));
  return [shown(value), typeof low === "number" && quiet(` [${shown(low)}, ${shown(high)}]`)];
}

// A chart is drawn only once it is in view, so that a page with dozens of them opens at once.
const drawings = new WeakMap();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    drawings.get(target)();
  }
}, { rootMargin: "200px" });

function plot(traces, layout, className = "plot") {
  const box = div(className);
  const axis = { automargin: true, gridcolor: "#eceff4", zeroline: false };
  const whole = {
    margin: { t: 24, r: 8, b: 8, l: 8 }, font: { family: "system-ui, sans-serif", size: 11 }, showlegend: false,
    // On a touch screen, dragging must scroll the page. The chart's buttons still zoom.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...layout, xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis },
  };
  const buttons = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]];
  drawings.set(box, () => Plotly.newPlot(box, traces, whole, { responsive: true, displaylogo: false, modeBarButtons: buttons }));
  watcher.observe(box);
  return box;
}

// ---- All runs: results and curves

const titleOf = (curve) => inWords(curve.name) + (curve.label && ` (${curve.label})`);
const isResult = ({ name }) => name.startsWith("eval_") && !/\/|^eval_(examples|cut_off_share)$/.test(name);
const hasRewards = (run) => run.curves.some((curve) => curve.name === "reward");
// With rewards, the loss hovers around zero however well the run goes, and the eval loss is only minus the reward.
const isMain = (curve, run) => hasRewards(run)
  ? ["reward", "sample_tokens", "no_signal_share"].includes(curve.name) || (isResult(curve) && curve.name !== "eval_loss")
  : curve.name === "loss" || isResult(curve);
const titlesOf = (isWanted) => unique(runs.flatMap((run) => run.curves.filter((curve) => isWanted(curve, run)).map(titleOf)));

function duration(seconds) {
  return seconds >= 5400 ? `${(seconds / 3600).toFixed(1)} h` : seconds >= 90 ? `${(seconds / 60).toFixed(1)} min` : `${Math.round(seconds)} s`;
}

function showResults() {
  const titles = titlesOf((curve, run) => isMain(curve, run) && (isResult(curve) || ["loss", "reward"].includes(curve.name)));
  const rows = runs.map((run) => {
    const onchange = (event) => {
      hiddenRuns[event.target.checked ? "delete" : "add"](run);
      showCurves();
    };
    const swatch = element("span", { className: "swatch" });
    swatch.style.background = colourOf(run);
    const values = titles.map((title) => {
      const curve = run.curves.find((one) => titleOf(one) === title);
      return curve ? figure({ value: (curve.smooth ?? curve.y).at(-1), low: curve.low?.at(-1), high: curve.high?.at(-1) }) : "-";
    });
    const name = element("label", {}, runs.length > 1 && element("input", { type: "checkbox", checked: true, onchange }), swatch, run.name);
    const steps = number(run.step) + (run.total_steps > run.step ? ` of ${number(run.total_steps)}` : "");
    return [name, steps, ...values, number(run.totals.tokens), run.totals.step_seconds ? duration(run.totals.step_seconds) : "-"];
  });
  const note = "These are the last values, with 95% intervals. A noisy curve gives the mean of its last steps.";
  fill("results", heading(2, "Results"), table(["run", "steps", ...titles, "tokens", "time in steps"], rows), element("p", {}, quiet(note)));
}

const setting = (value) => element("span", { title: value }, value.length > 48 ? `${value.slice(0, 45)}...` : value);

function differences() {
  const keys = unique(runs.flatMap((run) => Object.keys(run.settings))).sort();
  const differing = keys.filter((key) => unique(runs.map((run) => run.settings[key])).length > 1);
  if (runs.length === 1) return null;
  if (!differing.length) return element("p", {}, "The runs have the same settings.");
  const value = (run, key) => setting(run.settings[key] ?? "-");
  const laidOut = differing.length < runs.length
    ? table(["run", ...differing], runs.map((run) => [run.name, ...differing.map((key) => value(run, key))]))
    : table(["setting", ...runs.map((run) => run.name)], differing.map((key) => [key, ...runs.map((run) => value(run, key))]));
  return [heading(2, "Settings that differ"), laidOut];
}

function tracesOf(run, curve) {
  const line = { x: curve.x, y: curve.y, mode: "lines", line: { color: colourOf(run), width: 1.6 } };
  const named = { ...line, hovertemplate: `${forPlotly(run.name)}<br>step %{x}: %{y}<extra></extra>` };
  if (curve.smooth) return [{ ...named, opacity: 0.22 }, { ...named, y: curve.smooth }];
  const marked = { ...named, mode: curve.x.length < 40 ? "lines+markers" : "lines", marker: { size: 5 } };
  if (!curve.low || runs.length - hiddenRuns.size > 3) return [marked];
  const distances = (ends) => ends.map((end, at) => (end === null ? 0 : Math.abs(end - curve.y[at])));
  return [{ ...marked, error_y: { array: distances(curve.high), arrayminus: distances(curve.low), thickness: 1, width: 2 } }];
}

let isLogarithmic = false;

function showCurves() {
  const chart = (title) => {
    const shown = runs.filter((run) => !hiddenRuns.has(run));
    const traces = shown.flatMap((run) => run.curves.filter((curve) => titleOf(curve) === title).flatMap((curve) => tracesOf(run, curve)));
    const type = isLogarithmic && traces.every((trace) => trace.y.every((value) => value > 0)) ? "log" : "linear";
    return div("", heading(3, title), plot(traces, { xaxis: { title: { text: "step", standoff: 4 }, rangemode: "tozero" }, yaxis: { type } }));
  };
  const main = titlesOf((curve, run) => isMain(curve, run) && (curve.x.length > 1 || !isResult(curve)));  // one point is in the table
  const others = titlesOf(() => true).filter((title) => !main.includes(title));
  const section = document.getElementById("curves");
  const open = section.querySelector("details")?.open;
  section.querySelectorAll(".js-plotly-plot").forEach((box) => Plotly.purge(box));
  const onchange = () => {
    isLogarithmic = !isLogarithmic;
    showCurves();
  };
  fill("curves", heading(2, "Curves"),
    div("controls", element("label", {}, element("input", { type: "checkbox", checked: isLogarithmic, onchange }), " logarithmic"),
      quiet("Drag to zoom, and double-click to go back.")),
    div("charts", main.map(chart)),
    element("details", { open }, element("summary", {}, `${others.length} more curves`), div("charts", others.map(chart))));
}

// ---- One run: its evaluation, rollouts, data and settings

const text = (title, content, className = "") => div("", quiet(title), element("pre", { className }, element("span", {}, content || " ")));
const facts = (...items) => div("facts quiet", present(items).map((item) => element("span", {}, item)));
const named = (values, prefix = "") => Object.entries(values ?? {}).filter(([name, value]) => value !== null && !name.includes("/"))
  .map(([name, value]) => `${prefix}${inWords(name)} ${number(value)}`);
const thumbnails = (sources) => (sources ?? []).filter((src) => src.startsWith("data:image/")).map((src) => element("img", { src, alt: "" }));

// Shows a few of the items at a time, with a search and a choice of orders. An order is a key to sort by, lowest first.
function browser(items, draw, orders) {
  const list = div("");
  let order = 0;
  let count = CASES_AT_ONCE;
  const search = element("input", { type: "search", placeholder: "Search", ariaLabel: "Search", oninput: () => show(CASES_AT_ONCE) });
  const textOf = (value) => (value && typeof value === "object" ? Object.values(value).map(textOf).join("\n") : String(value));
  const texts = new Map(items.map((item) => [item, textOf({ ...item, images: "" }).toLowerCase()]));

  function show(newCount) {
    count = newCount;
    const key = Object.values(orders)[order];
    const found = items.filter((item) => texts.get(item).includes(search.value.toLowerCase())).sort((a, b) => key(a) - key(b));
    const more = found.length > count && element("button", { onclick: () => show(2 * count) }, "Show more");
    list.replaceChildren(...found.slice(0, count).map(draw), div("controls", more, quiet(`${Math.min(count, found.length)} of ${found.length}`)));
  }

  const sorter = choice("Order", Object.keys(orders), (index) => {
    order = index;
    show(CASES_AT_ONCE);
  });
  show(count);
  return [div("controls", search, sorter), list];
}

function answers(one) {
  const answer = (title, prefix) => {
    const [prediction, metrics] = [one[`${prefix}prediction`], one[`${prefix}metrics`]];
    const values = Object.entries(metrics ?? {}).filter(([name, value]) => value !== null && !name.includes("/")).map(([, value]) => value);
    const isEqual = prediction?.trim() === one.expected?.trim();
    const isRight = values.length ? values.every((value) => value === 1) : isEqual;
    const isWrong = values.length ? values.includes(0) : "probability" in one;
    return prediction !== undefined && text([title, ...named(metrics)].join(" · "), prediction, isRight ? "right" : isWrong ? "wrong" : "");
  };
  const expected = one.expected !== undefined && text(one.rejected === undefined ? "in the data" : "chosen", one.expected);
  return [text(one.turn ? `prompt of answer ${one.turn}` : "prompt", one.prompt, "end"),
    div("columns", expected, one.rejected !== undefined && text("rejected", one.rejected), answer("base", "base_"), answer("trained", ""), answer("server", "server_"))];
}

function evalCase(one) {
  const numbers = Object.fromEntries(Object.entries(one).filter(([, value]) => typeof value === "number"));
  return div("case", facts(one.row, named(numbers)), thumbnails(one.images), one.turns ? one.turns.map(answers) : answers(one));
}

function confusion(cells) {
  // With very many classes, those with the most mistakes are drawn.
  const mistakes = new Map(cells.flatMap(([wanted, found]) => [[wanted, 0], [found, 0]]));
  const wrong = cells.filter(([wanted, found]) => wanted !== found).sort((a, b) => b[2] - a[2]);
  for (const [wanted, found, count] of wrong) for (const name of [wanted, found]) mistakes.set(name, mistakes.get(name) + count);
  const names = [...mistakes.keys()].sort((a, b) => mistakes.get(b) - mistakes.get(a)).slice(0, 100)
    .sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const [z, hovertext] = [0, 1].map(() => names.map(() => names.map(() => null)));
  for (const [wanted, found, count] of cells) {
    const [row, column] = [names.indexOf(wanted), names.indexOf(found)];
    if (row < 0 || column < 0) continue;
    z[row][column] = count;
    hovertext[row][column] = `${count} labelled ${forPlotly(wanted)}<br>predicted ${forPlotly(found)}`;
  }
  const isSmall = names.length <= 20;
  const axis = (title) => ({ title: { text: title }, showgrid: false, showticklabels: isSmall, ticks: "",
    tickvals: names.map((_, at) => at), ticktext: names.map((name) => forPlotly(name.slice(0, 24))) });
  const heatmap = { type: "heatmap", z, hovertext, hoverinfo: "text", hoverongaps: false, zmin: 0, showscale: !isSmall, xgap: 1, ygap: 1,
    colorscale: [[0, "#c9dbf7"], [1, "#153e8a"]], texttemplate: isSmall ? "%{z}" : "" };
  const title = names.length < mistakes.size ? `Confusion among the ${names.length} classes with the most mistakes` : "Confusion";
  return div("columns",
    div("", heading(3, title), plot([heatmap], { xaxis: axis("predicted"), yaxis: { ...axis("label"), autorange: "reversed" } }, "plot square")),
    wrong.length > 0 && div("", heading(3, "Commonest mistakes"), table(["label", "predicted", "rows"], wrong.slice(0, 12))));
}

function showEvaluation(run, chosen = 0) {
  const views = run.evaluations.flatMap(({ origin, step, sets }) =>
    Object.entries(sets).map(([label, set]) => ({ ...set, title: `${label === "eval" ? "" : `${label}, `}by ${origin} at step ${number(step)}` })));
  if (!views.length) return fill("evaluation");
  const { title, figures, cases, examples, confusion: cells } = views[chosen];
  const rows = Object.keys(figures.trained).map((name) =>
    [inWords(name), ...Object.entries(figures).map(([model, byName]) => (byName[name] ? figure(byName[name], model === "difference") : "-"))]);
  const orders = { "worst first": (one) => cases.indexOf(one), "best first": (one) => -cases.indexOf(one) };
  if (cases.some((one) => "base_loss" in one || "base_reward" in one)) {
    orders["least gain on the base"] = (one) => ("reward" in one ? one.reward - one.base_reward : one.base_loss - one.loss);
  }
  const lacksBase = !cells && cases.length > 0 && !cases.some((one) => "chosen_score" in one || "base_prediction" in (one.turns?.[0] ?? one));
  fill("evaluation", heading(2, "Evaluation ", quiet(`${number(examples)} examples, ${title}`)),
    div("controls", choice("Show", views.map((view) => view.title), (index) => showEvaluation(run, index), chosen)),
    table(["", ...Object.keys(figures)], rows), cells && confusion(cells),
    cases.length > 0 && [heading(3, cases.length < examples ? `The ${cases.length} worst examples` : "Examples"),
      lacksBase && element("p", {}, quiet("For the base's and the trained answers side by side, run llmft eval with --output first.")),
      browser(cases, evalCase, orders)]);
}

function showRollouts(run) {
  const rollout = (one) => div("case",
    facts(`step ${number(one.step)}`, one.row, named({ fork: one.fork, reward: one.reward, advantage: one.advantage }), named(one.rewards), one.is_cut_off && "cut off"),
    one.prompt && text("prompt", one.prompt, "end"), one.turns.map(([role, content]) => text(role, content)));
  const orders = { "latest first": (one) => -one.step, "earliest first": (one) => one.step, "lowest reward": (one) => one.reward, "highest reward": (one) => -one.reward };
  fill("rollouts", run.rollouts.length > 0 && [heading(2, "Rollouts ", quiet("the first of some steps")), browser(run.rollouts, rollout, orders)]);
}

function showData({ data }) {
  if (!data) return fill("data");
  const side = (pieces) => element("pre", {}, pieces.map(([content, isTarget]) => (isTarget ? element("mark", {}, content) : content)));
  const bars = { type: "bar", x: data.lengths.map(([low, high]) => (low + high) / 2), y: data.lengths.map(([, , count]) => count),
    hovertext: data.lengths.map(([low, high, count]) => `${count} of ${low} to ${high} tokens`), hoverinfo: "text", marker: { color: COLOURS[0] } };
  const lines = [`Training: ${data.train}`, ...data.evals.map((summary) => `Eval: ${summary}`), data.labels && `Labels: ${data.labels}`, ...data.notices];
  fill("data", heading(2, "What was learned"),
    div("columns", element("ul", {}, present(lines).map((line) => element("li", {}, line))),
      plot([bars], { bargap: 0.05, xaxis: { title: { text: "tokens in a sequence" } }, yaxis: { title: { text: "sequences" } } })),
    data.examples.length > 0 && element("p", {}, "The model learns the ", element("mark", {}, "marked"), " text."),
    data.examples.map((one) => div("case", facts(one.title, one.row), thumbnails(one.images), one.sides.map(side))));
}

function showRun(run) {
  showEvaluation(run);
  showRollouts(run);
  showData(run);
  const settings = table(["setting", "value"], Object.entries(run.settings).sort(), "wraps");
  fill("settings", element("details", {}, element("summary", {}, "All settings"), settings));
}

showResults();
showCurves();
fill("differences", differences());
fill("chooser", runs.length > 1 && div("controls", choice("Details of", runs.map((run) => run.name), (index) => showRun(runs[index]))));
showRun(runs[0]);
