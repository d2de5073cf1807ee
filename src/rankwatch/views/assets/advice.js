// What would make the job faster. Every kind of advice is shown alike, so a new one needs nothing here.

const SHOWN_ADVICE = 3; // The rest are folded, so that the job's figures stay on the first screen.
const gain = (ratio) => `${ratio.toFixed(2)}x`;

function adviceRow(entry) {
  return el("li", { "data-key": entry.kind },
    el("div", { class: "gain" }, el("b", {}, gain(entry.speedup_ratio)), entry.kind, entry.ranks.length > 0 && el("div", {}, nameRanks(entry.ranks))),
    el("div", {},
      el("p", {}, entry.summary),
      entry.where && note(frameText(entry.where), entry.source !== "" && el("code", {}, entry.source)),
      el("div", { class: "change" },
        el("pre", {}, entry.change),
        el("button", { type: "button", "data-copy": "", "aria-label": `Copy the change for ${entry.kind}` }, copied === entry.change ? "Copied" : "Copy"))));
}

// The clipboard is denied to a page that came over plain HTTP from another machine. The text is then left selected.
let copied = null;
async function copyChange(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    copied = code.textContent;
  } catch {
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy") ? code.textContent : null;
  }
  draw();
}

function drawAdvice({ advice: report, advice_text: text, status, findings }) {
  const panel = byId("advice");
  panel.hidden = !report || !status.steps;
  if (panel.hidden) return;
  // While there is a fault to look into, all advice is folded, so that the blamed ranks stay in view.
  const hasFault = findings.some(({ state, severity, ranks }) => state === "open" && (severity === "critical" || (severity === "warning" && ranks.length)));
  const shown = report.advice.slice(0, hasFault ? 0 : SHOWN_ADVICE), rest = report.advice.slice(shown.length);
  panel.className = shown.length ? "" : "brief";
  fill(panel,
    el("div", { class: "bar" }, el("h2", {}, text.headline), el("span", { class: "muted" }, text.basis)),
    shown.length > 0 && el("ol", {}, shown.map(adviceRow)),
    rest.length > 0 && el("details", { "data-key": "rest" }, el("summary", {}, plural(rest.length, hasFault ? "change" : "smaller gain")), el("ol", {}, rest.map(adviceRow))),
    report.missing.length > 0 && el("div", { "data-key": "missing" }, report.missing.map((sentence) => note(sentence))));
}
