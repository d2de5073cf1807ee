// Lines and a heat map over time, on a canvas.

const MARGIN = { left: 72, right: 10, top: 8, bottom: 20 };
const TICK_PIXELS = 110; // Room for a time's label.
const TIME_TICKS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];
const DAY_SECONDS = 86400;
const LEAST_RANGE = 0.02; // Of the highest value. On a finer axis, the labels would all read the same.
const LEVEL_PERCENT = 2; // Healthy GPUs differ by this much.
const HOT_PERCENT = 30; // Of a step. Whatever is further behind has the full colour.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const endOf = (series) => series.start + series.width_seconds * (Object.values(series.lines)[0]?.length ?? 0);
const pointsOf = (series, name) => (series?.lines[name] ?? []).map((value, index) => [series.start + (index + 0.5) * series.width_seconds, value]);
const isKnown = (points) => points.some(([, value]) => value != null);

function showTip(event, text) {
  const tip = byId("tip");
  tip.hidden = !text;
  if (!text) return;
  (event.target.closest("dialog") ?? document.body).append(tip);
  tip.textContent = text;
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${event.clientY - tip.offsetHeight - 8}px`;
}

// Lays a figure out, draws its time axis, and returns what is needed to draw in it.
function frame(figure, { title, legend, caption, height, from, to }) {
  fill(figure,
    el("figcaption", {}, el("h2", {}, title), el("div", { class: "legend" }, legend)),
    el("canvas", { role: "img" }), caption && note(caption));
  const canvas = figure.querySelector("canvas"), pen = canvas.getContext("2d"), width = canvas.clientWidth;
  canvas.setAttribute("aria-label", title);
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  canvas.onmouseleave = (event) => showTip(event, null);
  pen.scale(devicePixelRatio, devicePixelRatio);
  const inner = Math.max(width - MARGIN.left - MARGIN.right, 1), bottom = height - MARGIN.bottom;
  const seconds = Math.max(to - from, 1), x = (time) => MARGIN.left + (inner * (time - from)) / seconds;
  const least = (seconds * TICK_PIXELS) / inner;
  const tick = TIME_TICKS.find((size) => size >= least) ?? Math.ceil(least / DAY_SECONDS) * DAY_SECONDS;
  const zone = 60 * new Date(from * 1e3).getTimezoneOffset();
  Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: colour("muted"), textAlign: "center", textBaseline: "middle" });
  for (let time = Math.ceil((from - zone) / tick) * tick + zone; x(time) < width - 26; time += tick) {
    pen.fillText((time - zone) % DAY_SECONDS ? clock(time, tick < 60) : day(time), x(time), height - 7);
  }
  pen.textAlign = "right";
  return { canvas, pen, x, inner, bottom, timeAt: (event) => from + (seconds * (event.offsetX - MARGIN.left)) / inner };
}

// A line is {name, points, hue, dashed, thin}. By default the axis starts at zero, so that noise looks as small as it is.
// A mark is {name, from, to, hue}, a stretch of time that is shaded. `labelOf` adds to the tip of the first line's nth point.
function lineChart(figure, { lines, write, unit = () => 1, height = 150, fromZero = true, legend = true, marks = [], labelOf, ...options }) {
  lines = lines.filter((line) => isKnown(line.points));
  if (!lines.length) return fill(figure, el("h2", {}, options.title), note("Not measured."));
  const key = (line) => el("span", {}, el("i", { class: line.dashed ? "line dashed" : "line", css: `color: var(--${line.hue})` }), line.name);
  const { canvas, pen, x, inner, bottom, timeAt } = frame(figure, { ...options, height, legend: legend && lines.length > 1 && lines.map(key) });
  const values = lines.flatMap((line) => line.points.map(([, value]) => value).filter((value) => value != null));
  const highest = Math.max(...values) || +fromZero, lowest = fromZero ? 0 : Math.min(...values);
  const range = Math.max(highest - lowest, Math.abs(highest) * LEAST_RANGE) || 1;
  const least = range / unit(highest) / 4, power = 10 ** Math.floor(Math.log10(least));
  const tick = [1, 2, 2.5, 5, 10].find((factor) => factor * power >= least) * power * unit(highest);
  const first = Math.floor(lowest / tick + 1e-9), last = Math.max(Math.ceil(highest / tick - 1e-9), first + 1);
  const y = (value) => bottom - ((bottom - MARGIN.top) * (value / tick - first)) / (last - first);
  for (let index = first; index <= last; index++) {
    pen.fillStyle = colour("muted");
    pen.fillText(index ? write(index * tick) : "0", MARGIN.left - 8, y(index * tick));
    pen.fillStyle = colour("rule");
    pen.fillRect(MARGIN.left, Math.round(y(index * tick)), inner, 1);
  }
  pen.beginPath();
  pen.rect(MARGIN.left, 0, inner + 2, bottom + 2);
  pen.clip();
  for (const mark of marks) {
    const left = Math.min(x(mark.from), MARGIN.left + inner), height = bottom - MARGIN.top;
    Object.assign(pen, { fillStyle: colour(mark.hue), globalAlpha: 0.12 });
    pen.fillRect(left, MARGIN.top, Math.max(x(mark.to) - left, 0), height);
    pen.globalAlpha = 1;
    pen.fillRect(Math.round(left), MARGIN.top, 2, height);
  }
  for (const line of [...lines].reverse()) {
    Object.assign(pen, { strokeStyle: colour(line.hue), lineWidth: line.thin ? 1 : 2, lineJoin: "round", lineCap: "round" });
    pen.setLineDash(line.dashed ? [4, 6] : []);
    pen.beginPath();
    line.points.forEach(([time, value], index) => {
      if (value == null) return;
      if (line.points[index - 1]?.[1] == null) pen.moveTo(x(time) - 0.5, y(value));
      pen.lineTo(x(time), y(value));
    });
    pen.stroke();
  }
  canvas.onmousemove = (event) => {
    const time = timeAt(event), distance = (point) => Math.abs(point[0] - time);
    const nearest = (line) => line.points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    const point = nearest(lines[0]), heading = present([moment(point[0]), labelOf?.(lines[0].points.indexOf(point))]).join(", ");
    const marked = marks.filter((mark) => x(mark.from) - 3 <= event.offsetX && event.offsetX <= x(mark.to) + 3).map((mark) => mark.name);
    showTip(event, [heading, ...lines.map((line) => `${line.name}: ${write(nearest(line)[1])}`), ...marked].join("\n"));
  };
}

function heatChart(figure, { heat, series, ranks, from, to, onRank }) {
  const title = "Who is behind their peers", bands = heat.percent.length, size = heat.ranks_per_band;
  if (!bands) return fill(figure, el("h2", {}, title), note("Not measured."));
  const rowPixels = Math.max(Math.min(Math.floor(192 / bands), 22), 3);
  const { canvas, pen, x, timeAt } = frame(figure, {
    title, from, to, height: MARGIN.top + bands * rowPixels + MARGIN.bottom,
    legend: el("span", {}, "level", el("i", { class: "ramp" }), `${HOT_PERCENT}% of a step behind`),
    caption: size > 1 && `A row shows the worst of ${size} ranks. Point at it to see which.`,
  });
  const every = 2 ** Math.max(Math.ceil(Math.log2(16 / rowPixels)), 0), cold = colour("cold"), hot = colour("hot");
  const edge = (at) => Math.max(Math.round(x(Math.min(series.start + at * series.width_seconds, to))), MARGIN.left);
  heat.percent.forEach((row, band) => {
    const top = MARGIN.top + band * rowPixels;
    Object.assign(pen, { fillStyle: colour("muted"), globalAlpha: 1 });
    if (band % every === 0) pen.fillText(`rank ${band * size}`, MARGIN.left - 8, top + rowPixels / 2);
    const strengths = row.map((value) => (value < 0 ? null : value <= LEVEL_PERCENT ? 0 : Math.min(value / HOT_PERCENT, 1)));
    let first = 0;
    strengths.forEach((strength, index) => {
      if (strength === strengths[index + 1]) return; // Equal neighbours are one rectangle.
      for (const [fillStyle, globalAlpha] of strength == null ? [] : [[cold, 1], [hot, strength]]) {
        Object.assign(pen, { fillStyle, globalAlpha });
        pen.fillRect(edge(first), top, edge(index + 1) - edge(first), rowPixels - (rowPixels > 5));
      }
      first = index + 1;
    });
  });
  const cellAt = (event) => {
    const band = Math.floor((event.offsetY - MARGIN.top) / rowPixels), time = timeAt(event);
    const index = Math.floor((time - series.start) / series.width_seconds), value = heat.percent[band]?.[index];
    return value >= 0 && heat.rank[band][index] < ranks ? { time, value, rank: heat.rank[band][index] } : null;
  };
  canvas.onmousemove = (event) => {
    const cell = cellAt(event);
    showTip(event, cell && `${moment(cell.time)}\nrank ${cell.rank}: ${cell.value}% of a step behind`);
  };
  canvas.onclick = (event) => cellAt(event) && onRank(cellAt(event).rank);
}
