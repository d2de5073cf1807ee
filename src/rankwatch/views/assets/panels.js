// Throughput, memory, learning rates and GPUs.

const SHOWN_GPUS = 8;
const FORECAST_SPANS = 1; // The axis reaches at most this many times the time shown into the future.
const withUnit = (unit, scale = 1) => orUnknown((value) => `${whole(value / scale)} ${unit}`);

const GPU_COLUMNS = [
  ["rank", (gpu) => (gpu.rank == null ? UNKNOWN : rankLink(gpu.rank))],
  ["node", (gpu) => gpu.node, "text"],
  ["GPU", (gpu) => `${gpu.index}: ${gpu.name ?? UNKNOWN}`, "text"],
  ["busy", (gpu) => percent(gpu.utilization_ratio)],
  ["memory", (gpu) => `${bytes(gpu.memory_used_bytes)} of ${bytes(gpu.memory_total_bytes)}`],
  ["power", (gpu) => withUnit("W")(gpu.power_watts)],
  ["heat", (gpu) => withUnit("°C")(gpu.temperature_celsius)],
  ["clock", (gpu) => withUnit("MHz", 1e6)(gpu.sm_clock_hertz) + (gpu.slowed_by.length ? `, slowed by ${gpu.slowed_by.join(" and ")}` : "")],
];

function drawThroughput({ status, step_seconds, paused_seconds, end }, pace, times) {
  const tile = (figure, label, tone) => el("div", { class: tone }, el("b", {}, figure), label);
  const total = Object.values(status.rank_seconds).reduce((a, b) => a + b, 0);
  const lost = Object.entries(status.rank_seconds).filter(([use, seconds]) => use !== "useful" && seconds > total / 200);
  // In a pause the hub gives a live job's rates as zero, and any other's over the whole run, with the pause.
  const isRecent = status.state === "running" && !saved, overall = status.throughput?.samples_per_second?.total;
  const when = !paused_seconds ? "" : !status.paused_seconds ? ", before" : isRecent ? ", now" : ", with the pause";
  fill(byId("figures"),
    el("div", { class: "tiles" },
      paused_seconds != null && tile(duration(paused_seconds), end ? "with no step at the end" : "since the last step", "warning"),
      status.samples_per_second != null && tile(amount(status.samples_per_second), `samples/s${when}`),
      status.paused_seconds > 0 && isRecent && overall != null && tile(amount(overall), "samples/s, whole run"),
      status.tokens_per_second != null && !(paused_seconds && isRecent) && tile(amount(status.tokens_per_second), `tokens/s${when}`),
      tile(duration(step_seconds), `a step${paused_seconds ? ", before" : ""}`),
      tile(whole(status.steps), `steps on ${plural(status.world_size, "rank")}`)),
    total > 0 && note(`${percent((status.rank_seconds.useful ?? 0) / total)} of the run was useful work.`,
      lost.length > 0 && ` Lost to ${lost.map(([use, seconds]) => `${use}\u00a0${percent(seconds / total)}`).join(", ")}.`));
  const unit = status.samples_per_second != null ? "samples" : "steps", points = pointsOf(pace, `${unit}_per_second`);
  if (paused_seconds && points.length) points.push([Math.max(times.to, points.at(-1)[0]), 0]);
  lineChart(byId("throughput"), { ...times, title: `Throughput, in ${unit} a second`, write: amount, lines: [{ name: `${unit}/s`, points, hue: "line" }] });
}

function drawMemory(figure, title, lines, limit, leak, { from, to }) {
  const { bytes_per_second: growth, seconds_left: left, limit_bytes: leakLimit } = leak?.evidence ?? {};
  let caption;
  if ([growth, left, leakLimit].every(Number.isFinite)) {
    const ahead = Math.min(left, FORECAST_SPANS * (to - from)), used = leakLimit - growth * left;
    lines.push({ name: "forecast", points: [[to, used], [to + ahead, used + growth * ahead]], hue: "critical", dashed: true });
    caption = `At ${bytes(growth)} a second, it reaches the limit of ${bytes(leakLimit)} in ${duration(left)}.`;
    [limit, to] = [leakLimit, to + ahead];
  }
  if (limit) lines.push({ name: "limit", points: [[from, limit], [to, limit]], hue: "muted", dashed: true });
  lineChart(figure, { title, lines, caption, from, to, height: 190, write: bytes, unit: (size) => 1024 ** bytePower(size) });
}

function drawGauges({ gauges, findings }, history, times) {
  const line = (name, key, hue) => ({ name, hue, points: pointsOf(history, key) });
  const leak = (onGpu) => findings.find((f) => f.kind === "memory_leak" && f.state === "open" && (f.cause === "gpu") === onGpu);
  const host = [line("fullest node", "node_bytes", "line"), line("largest rank", "rank_bytes", "data"), line("median rank", "usual_rank_bytes", "optimizer")];
  drawMemory(byId("host-memory"), "Host memory", host, gauges.node_limit_bytes, leak(false), times);

  const gpu = line("fullest GPU", "gpu_bytes", "line");
  byId("gpu-memory").hidden = !isKnown(gpu.points);
  if (isKnown(gpu.points)) drawMemory(byId("gpu-memory"), "GPU memory", [gpu], gauges.gpu_limit_bytes, leak(true), times);
  const render = (page) => table(GPU_COLUMNS, page, (row) => ({ class: row.slowed_by.length ? "warning" : null, "data-rank": row.rank }));
  fill(byId("gpus"), gauges.gpus.length
    ? paged("gpus", gauges.gpus, SHOWN_GPUS, "blamed and slowed ones first", render)
    : note(gauges.no_gpus ? `No readings, as ${gauges.no_gpus}.` : "No readings."));

  const [highest, lowest] = [line("highest", "highest_rate", "data"), line("lowest", "lowest_rate", "line")];
  const differ = highest.points.some(([, value], index) => value !== lowest.points[index][1]);
  lineChart(byId("rate"), { ...times, title: "Learning rate of the first group", write: rate, lines: differ ? [lowest, highest] : [{ ...lowest, name: "rate" }] });
  fill(byId("rates"), gauges.rates.length > 0 && table([
    ["optimizer", (row) => row.optimizer, "text"], ["group", (row) => row.group], ["rate", (row) => rate(row.value)], ["on", (row) => row.ranks, "text"],
  ], gauges.rates));
}
