// Formats numbers and times as the console does.

const UNKNOWN = "–";
const orUnknown = (write) => (value) => (value == null ? UNKNOWN : write(value));
const whole = orUnknown((value) => Math.round(value).toLocaleString("en-US"));
const amount = orUnknown((value) => (value >= 100 ? whole(value) : String(+value.toPrecision(3))));
const percent = orUnknown((ratio) => `${Math.round(100 * ratio)}%`);
// Formats a share so that a tiny one doesn't read as zero.
const share = orUnknown((ratio) => (ratio > 0 && ratio < 1e-4 ? "<0.01%" : `${(100 * ratio).toFixed(!ratio ? 0 : ratio < 0.01 ? 2 : 1)}%`));
const rate = orUnknown((value) => (value && value < 0.01 ? (+value.toPrecision(4)).toExponential() : String(+value.toPrecision(4))));
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const duration = orUnknown((seconds) => {
  if (seconds < 0.9995) return `${amount(seconds * 1e3)} ms`;
  if (seconds < 120) return `${seconds < 10 ? amount(seconds) : whole(seconds)} s`;
  return seconds < 7200 ? `${whole(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
});

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const bytePower = (size) => Math.min(Math.floor(Math.log2(Math.max(Math.abs(size), 1)) / 10), BYTE_UNITS.length - 1);
const bytes = orUnknown((size) => `${amount(size / 1024 ** bytePower(size))} ${BYTE_UNITS[bytePower(size)]}`);

const clock = (time, seconds = true) => new Date(time * 1e3).toTimeString().slice(0, seconds ? 8 : 5);
const day = (time) => new Date(time * 1e3).toLocaleDateString("en-US", { month: "short", day: "numeric" });
const moment = (time) => `${day(time)}, ${clock(time)}`;
const zoneAt = (time) => new Date(time * 1e3).toLocaleTimeString("en-US", { timeZoneName: "short" }).split(/\s/).at(-1);
// With the time zone, for someone who reads it elsewhere or later.
const fullMoment = (time) => `${day(time)}, ${new Date(time * 1e3).getFullYear()} at ${clock(time)} ${zoneAt(time)}`;
const frameText = (frame) => `${frame.file}:${frame.line}, in ${frame.function}`;

function nameRanks(ranks, listed = 8) {
  const spans = [];
  for (const rank of [...ranks].sort((a, b) => a - b)) {
    if (spans.length && rank <= spans.at(-1)[1] + 1) spans.at(-1)[1] = rank;
    else spans.push([rank, rank]);
  }
  const parts = spans.slice(0, listed).map(([first, last]) => (first === last ? first : `${first}-${last}`));
  const rest = spans.slice(listed).reduce((sum, [first, last]) => sum + last - first + 1, 0);
  return `${ranks.length === 1 ? "rank" : "ranks"} ${parts.join(", ")}${rest ? `, and ${rest} more` : ""}`;
}
