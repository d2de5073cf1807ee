// The table of ranks, and one rank's detail.

const SHOWN_RANKS = 12;

// `names` is the overview's phase_names, which gives the order of each row's `phases`.
const secondsIn = (names, row, phase) => row.phases?.[names.indexOf(phase)];
const waitLast = (names) => [...names.filter((phase) => phase !== "wait"), "wait"];
const doingLabel = (end) => (end ? "last in" : "now in");
const phaseName = (phase) => [el("i", { class: phase }), phase === "wait" ? "waiting for others" : phase];

function phaseBar(names, row, longest) {
  const part = (phase) => el("i", {
    class: phase, title: `${phase}: ${duration(secondsIn(names, row, phase))}`, css: `width: ${(99 * secondsIn(names, row, phase)) / longest}%`,
  });
  return el("div", { class: "stack" }, waitLast(names).filter((phase) => secondsIn(names, row, phase) > longest / 1000).map(part));
}

function drawRanks({ ranks, end, paused_seconds, phase_names: names }) {
  fill(byId("ranks-title"), `Each rank's step${paused_seconds ? ", before the pause" : ""}`);
  const wanted = byId("filter").value.trim().toLowerCase().replace(/^rank\s*/, "");
  let rows = ranks.filter((row) => (/^\d+$/.test(wanted) ? row.rank === +wanted : row.node.toLowerCase().includes(wanted)));
  // If all ranks fit, sort by rank with culprits first. Otherwise noise would swap rows under the pointer.
  if (rows.length <= SHOWN_RANKS) rows = rows.sort((a, b) => !a.blamed - !b.blamed || a.rank - b.rank);
  const longest = ranks.reduce((most, row) => Math.max(most, row.phases?.reduce((a, b) => a + b) ?? 0), 0);
  byId("filter").hidden = ranks.length <= SHOWN_RANKS && !wanted;
  fill(byId("legend"), waitLast(names).filter((phase) => ranks.some((row) => secondsIn(names, row, phase))).map((phase) => el("span", {}, phaseName(phase))));
  const columns = [
    ["rank", (row) => rankLink(row.rank)],
    ["node", (row) => row.node, "text"],
    [doingLabel(end), (row) => row.doing, "text now"],
    ["own work, then waiting", (row) => phaseBar(names, row, longest), "fill"],
    ["step", (row) => duration(row.step_seconds)],
    ["wait", (row) => duration(secondsIn(names, row, "wait"))],
    ["behind", (row) => percent(row.behind_ratio)],
    ["memory", (row) => bytes(row.memory_bytes)],
  ];
  const render = (page) => table(columns, page, (row) => ({ class: row.blamed, "data-rank": row.rank }));
  fill(byId("ranks"), rows.length ? paged("ranks", rows, SHOWN_RANKS, "worst first", render) : note("No rank matches."));
}

function drawDetail({ ranks, findings, gauges, figures, end, phase_names: names }, rank, series) {
  const row = ranks.find((each) => each.rank === rank), gpu = gauges.gpus.find((each) => each.rank === rank);
  fill(byId("detail-title"), `Rank ${rank}`);
  fill(byId("detail-facts"),
    row ? facts([
      ["where", present([row.node, row.device, `pid ${row.pid}`]).join(", ")],
      [doingLabel(end), row.doing],
      ["steps", `${whole(row.steps)}, at ${duration(row.step_seconds)} each and ${amount(row.samples_per_second)} samples/s`],
      ...rankFigures(figures, rank),
      ["memory", `${bytes(row.memory_bytes)}, with its loader's workers`],
      ...(gpu ? [["GPU", GPU_COLUMNS.slice(3).map(([name, cell]) => `${name} ${cell(gpu)}`).join(", ")]] : []),
    ]) : note("This rank hasn't reported."),
    findings.filter((finding) => finding.state === "open" && finding.ranks.includes(rank)).map(findingCard));
  fill(byId("detail-phases"), row?.phases && table([
    ["phase", phaseName, "text"],
    ["in a step", (phase) => duration(secondsIn(names, row, phase))],
    ["share", (phase) => share(secondsIn(names, row, phase) / row.step_seconds)],
  ], waitLast(names).filter((phase) => secondsIn(names, row, phase))));
  byId("detail-chart").hidden = !series;
  if (!series) return;
  lineChart(byId("detail-chart"), {
    title: "Own work in a step", from: series.start, to: endOf(series), write: duration,
    lines: [
      { name: `rank ${rank}`, points: pointsOf(series, "own"), hue: "data" },
      { name: "its peers", points: pointsOf(series, "peers"), hue: "line" },
      { name: "whole step", points: pointsOf(series, "step"), hue: "muted", dashed: true },
    ],
  });
}
