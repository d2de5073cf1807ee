// What would make the job faster. Every kind of advice is shown alike, so a new one needs nothing here.

const SHOWN_ADVICE = 3; // The rest are folded, so that the job's figures stay on the first screen.
const gain = (ratio) => `${ratio.toFixed(2)}x`;

function adviceRow(entry) {
  return el("li", { "data-key": entry.kind },
    el("div", { class: "gain" }, el("b", {}, gain(entry.speedup_ratio)), entry.kind, entry.ranks.length > 0 && el("div", {}, nameRanks(entry.ranks))),
    el("div", {},
      el("p", {}, entry.summary),
      entry.where && el("p", { class: "muted" }, frameText(entry.where)),
      entry.source && el("p", {}, el("code", {}, entry.source))),
    el("div", { class: "change" },
      el("pre", {}, entry.change),
      el("button", { type: "button", "data-copy": "", "aria-label": `Copy the change for ${entry.kind}` }, copied === entry.change ? "Copied" : "Copy")));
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

function drawAdvice({ advice: report, advice_text: text, status }) {
  const panel = byId("advice");
  panel.hidden = !report || !status.steps;
  if (panel.hidden) return;
  const entries = report.advice, rest = entries.slice(SHOWN_ADVICE);
  panel.className = entries.length ? "" : "brief";
  fill(panel,
    el("div", { class: "bar" }, el("h2", {}, text.headline), el("span", { class: "muted" }, text.basis)),
    entries.length > 0 && el("ol", {}, entries.slice(0, SHOWN_ADVICE).map(adviceRow)),
    rest.length > 0 && el("details", { "data-key": "rest" }, el("summary", {}, plural(rest.length, "smaller gain")), el("ol", {}, rest.map(adviceRow))),
    report.missing.length > 0 && el("div", { "data-key": "missing" }, report.missing.map((sentence) => note(sentence))));
}
