// The loss, the gradient norm and logged values beside the step time, with the findings marked.

const FIGURE_TITLES = { loss: "Loss", gradient_norm: "Gradient norm" };
const MARKED_FINDINGS = 20; // Open ones come first. More would hide the curve.
const figureText = orUnknown((value) => (value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6) ? (+value.toPrecision(3)).toExponential() : String(+value.toPrecision(4))));

function findingMarks(findings, to) {
  return findings.filter((finding) => finding.severity !== "info").slice(0, MARKED_FINDINGS).map((finding) => ({
    from: finding.opened_at, to: finding.resolved_at ?? to, hue: finding.severity,
    name: finding.kind + (finding.ranks.length ? ` on ${nameRanks(finding.ranks, 2)}` : ""),
  }));
}

function figureLines(points) {
  const line = (name, index, style) => ({ name, points: points.map((point) => [point[0], point[index]]), ...style });
  const differ = points.some(([, , , lowest, highest]) => lowest !== highest), edge = { hue: "muted", thin: true };
  return differ ? [line("mean", 2, { hue: "line" }), line("highest rank", 4, edge), line("lowest rank", 3, edge)] : [line("value", 2, { hue: "line" })];
}

function drawFigures({ figures, findings }, pace, times) {
  const marks = findingMarks(findings, times.to), options = { ...times, marks, height: 170 };
  const charts = Object.entries(figures?.curves ?? {}).map(([name, bySpan]) => {
    const points = inSpan(bySpan);
    return {
      title: FIGURE_TITLES[name] ?? name.replace(/^value\//, ""), lines: figureLines(points), write: figureText, fromZero: false, legend: false,
      caption: `${figureText(points.at(-1)[2])} at step ${whole(points.at(-1)[1])}`,
      labelOf: (index) => `step ${whole(points[index][1])}`,
    };
  });
  const seconds = pointsOf(pace, "steps_per_second").map(([time, rate]) => [time, rate ? 1 / rate : null]);
  charts.splice(figures?.curves.loss ? 1 : 0, 0, { title: "Step time", write: duration, lines: [{ name: "a step", points: seconds, hue: "line" }] });
  byId("curves-panel").hidden = !figures;
  if (!figures) return;
  const holder = byId("curves");
  while (holder.children.length > charts.length) holder.lastChild.remove();
  while (holder.children.length < charts.length) holder.append(el("figure"));
  charts.forEach((chart, index) => lineChart(holder.children[index], { ...options, ...chart }));
  const names = [...new Map(marks.map((mark) => [mark.name, mark])).values()];
  fill(byId("curves-legend"),
    charts.some((chart) => chart.lines.length > 1) && [
      el("span", {}, el("i", { class: "line", css: "color: var(--line)" }), "mean of ranks"),
      el("span", {}, el("i", { class: "line thin" }), "highest and lowest rank")],
    names.map((mark) => el("span", {}, el("i", { class: `mark ${mark.hue}` }), mark.name)),
    figures.left_out > 0 && el("span", {}, `${plural(figures.left_out, "more value")} in figures.json and the metrics`));
}

// A row for each figure of a rank's own, for its details. A loss that isn't finite arrives as null.
const rankFigures = (figures, rank) => Object.entries(figures?.by_rank ?? {}).filter(([, values]) => rank in values)
  .map(([name, values]) => [FIGURE_TITLES[name].toLowerCase(), values[rank] == null ? "not finite" : figureText(values[rank])]);
