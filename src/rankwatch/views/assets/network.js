// Bus bandwidth, and the bytes of each kind of collective.

const RATE_UNITS = ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]; // Powers of 1,000, as in nccl-tests.
const ratePower = (speed) => Math.min(Math.floor(Math.log10(Math.max(speed, 1)) / 3), RATE_UNITS.length - 1);
const bandwidth = orUnknown((speed) => `${amount(speed / 1000 ** ratePower(speed))} ${RATE_UNITS[ratePower(speed)]}`);

function drawNetwork({ gauges, status }, history, times) {
  const sizes = Object.entries(gauges.collective_bytes ?? {}).sort((a, b) => b[1] - a[1]);
  byId("network").hidden = status.world_size < 2 || !sizes.length;
  if (byId("network").hidden) return;
  const total = sizes.reduce((sum, [, size]) => sum + size, 0), isBound = gauges.bus_is_lower_bound;
  fill(byId("collectives"),
    el("div", { class: "tiles" }, el("div", {}, el("b", {}, `${isBound ? "≥ " : ""}${bandwidth(gauges.bus_bytes_per_second)}`), "bus bandwidth")),
    table([["collective", ([name]) => name, "text"], ["for each rank, in all", ([, size]) => bytes(size)], ["share", ([, size]) => percent(size / total)]], sizes));
  lineChart(byId("bandwidth"), {
    ...times, title: "Bus bandwidth, as in nccl-tests", write: bandwidth,
    lines: [{ name: "bus bandwidth", points: pointsOf(history, "bus_bytes_per_second"), hue: "line" }],
    caption: isBound && "Transfers overlap with compute, so the links are at least this fast.",
  });
}
