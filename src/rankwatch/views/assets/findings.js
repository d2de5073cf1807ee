// Findings. Every kind is shown alike, so a new one needs nothing here.

const LINKED_RANKS = 8;
const SHOWN_FINDINGS = 5; // More would push everything else off the screen.
const MAX_EVIDENCE_LENGTH = 20000;

function findingCard(finding) {
  const open = finding.state === "open", rows = [...finding.details];
  if (finding.where && !rows.some(([label]) => label === "line")) rows.push(["line", frameText(finding.where)]);
  const evidence = JSON.stringify(finding.evidence, (_, value) => (typeof value === "number" && value % 1 ? +value.toPrecision(4) : value), 2);
  const more = finding.ranks.length - LINKED_RANKS;
  return el("article", { class: open ? finding.severity : "plain", "data-key": finding.id },
    el("div", { class: "meta" },
      el("span", { class: "pill" }, open ? finding.severity : "resolved"),
      el("span", {}, finding.kind + (finding.cause ? ` (${finding.cause})` : "")),
      el("span", {}, open ? `since ${moment(finding.opened_at)}` : `${moment(finding.opened_at)}, for ${duration(finding.resolved_at - finding.opened_at)}`),
      finding.ranks.slice(0, LINKED_RANKS).map((rank) => rankLink(rank, `rank ${rank}`)),
      more > 0 && el("span", {}, `and ${whole(more)} more`)),
    el("h2", {}, finding.summary),
    facts([
      ...rows.map(([label, text], index) => [label, !label && rows[index - 1]?.[0] === "line" ? el("code", {}, text) : text]),
      ["advice", finding.advice],
    ]),
    evidence !== "{}" && el("details", {}, el("summary", {}, "Evidence"),
      el("pre", {}, evidence.length > MAX_EVIDENCE_LENGTH ? `${evidence.slice(0, MAX_EVIDENCE_LENGTH)}\n… The run folder has the rest.` : evidence)));
}

function drawFindings({ findings, ended }) {
  const cards = (name, some) => paged(name, some, SHOWN_FINDINGS, "gravest first", (page) => el("div", {}, page.map(findingCard)));
  const fold = (name, some, words) => some.length > 0 && el("details", { "data-key": name, open: ended && !open.length }, el("summary", {}, plural(some.length, words)), cards(name, some));
  const open = findings.filter((finding) => finding.state === "open");
  fill(byId("findings"),
    el("div", {}, cards("open", open)),
    fold("resolved", findings.filter((finding) => finding.state !== "open"), "resolved finding"));
}
