// The list of runs and nodes, and the page of one run, whose number follows the # in the address.

const saved = JSON.parse(byId("saved").textContent);
const tagsOf = (run) => Object.entries(run.tags).map(([name, value]) => `${name}=${value}`).join(", ");

function drawRuns() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matches = ({ run }) => words.every((word) => `${run.run} ${run.user} ${run.outcome} ${tagsOf(run)}`.toLowerCase().includes(word));
  const entries = saved.runs.map((entry, index) => ({ ...entry, index })).filter(matches);
  const columns = [
    ["run", ({ run, index }) => el("a", { href: `#run-${index + 1}` }, run.run), "text"],
    ["user", ({ run }) => run.user ?? UNKNOWN, "text"],
    ["tags", ({ run }) => tagsOf(run), "text"],
    ["last seen", ({ run }) => moment(run.ended_at), "text"],
    ["outcome", ({ run }) => outcomePill(run.outcome), "text"],
    ["attempts", ({ run }) => whole(run.attempts)],
    ["time", ({ run }) => duration(wholeSeconds(run))],
    ["goodput", ({ run }) => percent(run.goodput_ratio)],
    ["where the time went", ({ run }) => timeBar(run), "share"],
  ];
  fill(byId("runs"), entries.length ? paged("runs", entries, 15, "newest first", (rows) => table(columns, rows)) : note("No run matches."));
}

function drawNodes() {
  const columns = [
    ["node", (node) => node.node, "text"],
    ["suspect", (node) => (node.suspect ? "yes" : "no"), "text"],
    ["runs", (node) => whole(node.runs)],
    ["faulty runs", (node) => whole(node.faulty_runs)],
    ["score", (node) => node.score.toFixed(2)],
    ["last fault", (node) => (node.last_fault_at ? moment(node.last_fault_at) : UNKNOWN), "text"],
    ["findings", (node) => Object.entries(node.kinds).map(([kind, count]) => `${count} ${kind}`).join(", ") || UNKNOWN, "text"],
  ];
  fill(byId("nodes"),
    saved.exclude ? el("p", {}, "To leave the suspect nodes out of a Slurm job: ", el("code", {}, saved.exclude)) : note("No node is suspect."),
    paged("nodes", saved.nodes, 10, "worst first", (rows) => table(columns, rows, (node) => ({ class: node.suspect && "warning" }))));
}

function drawLists() {
  const suspects = saved.nodes.filter((node) => node.suspect).length;
  const [useful, all] = [(run) => run.useful_seconds, wholeSeconds].map((of) => saved.runs.reduce((sum, { run }) => sum + of(run), 0));
  const parts = [plural(saved.runs.length, "run"), all > 0 && `${percent(useful / all)} goodput`, suspects ? plural(suspects, "suspect node") : "no suspect node"];
  Object.assign(byId("verdict"), { textContent: present(parts).join(", "), className: suspects ? "warning" : "plain" });
  fill(byId("uses"), USES.map((use) => swatch(use, use)));
  drawRuns();
  drawNodes();
  byId("skipped").hidden = !saved.skipped.length;
  fill(byId("skipped"), el("details", {}, el("summary", {}, `${plural(saved.skipped.length, "folder")} skipped`),
    el("ul", {}, saved.skipped.map(({ folder, reason }) => el("li", {}, `${folder}: ${reason}`)))));
}

function drawRun({ run, advice, findings, finding_count: count }) {
  const all = wholeSeconds(run), tone = OUTCOME_TONES[run.outcome];
  const state = { running: "is running", cancelled: "was cancelled" }[run.outcome] ?? run.outcome;
  const known = [["user", run.user], ["command", run.command && el("code", {}, run.command)], ["commit", run.commit], ["tags", tagsOf(run)]];
  const spent = (use) => secondsOf(run, use) > 0 && swatch(use, `${use} ${duration(secondsOf(run, use))} (${percent(secondsOf(run, use) / all)})`);
  const finding = ({ folder, kind, severity, summary, nodes }) => el("article", { class: severity },
    el("div", { class: "meta" }, el("span", { class: "pill" }, kind), `in ${folder}`, nodes.length > 0 && `, on ${nodes.join(", ")}`), summary);
  const linkOf = (attempt) => saved.links[attempt.folder];
  fill(byId("one"),
    el("h1", { class: tone }, `${run.run} ${state}`),
    el("section", { id: "goodput" },
      el("div", { class: "bar" }, el("h2", {}, all > 0 ? `Goodput is ${percent(run.goodput_ratio)} of ${duration(all)}` : "No time was recorded")),
      timeBar(run), el("div", { class: "legend" }, USES.map(spent)),
      advice && el("p", {}, `To lose least, ${advice}`),
      facts(known.filter(([, value]) => value))),
    el("section", { id: "attempts" }, attemptsView(run, linkOf),
      note(run.attempt_details.every(linkOf) ? "A folder's link opens its ranks, charts and findings." : "For a launch's ranks, charts and findings, run: rankwatch page FOLDER")),
    el("section", { id: "findings" }, el("h2", {}, count > findings.length ? `The last ${findings.length} of ${whole(count)} findings` : "Findings"),
      findings.length ? findings.map(finding) : note("There was no warning or worse.")));
}

function draw() {
  const entry = saved.runs[location.hash.match(/^#run-(\d+)$/)?.[1] - 1];
  byId("lists").hidden = Boolean(entry);
  byId("one").hidden = byId("back").hidden = !entry;
  fill(byId("run"), `${saved.folder}, as of ${moment(saved.at)}`);
  document.title = `${entry?.run.run ?? "Runs"} · rankwatch`;
  if (entry) drawRun(entry);
  else drawLists();
}

document.addEventListener("click", ({ target }) => {
  const { list, first } = target.closest("[data-list]")?.dataset ?? {};
  if (!list) return;
  firstShown[list] = +first;
  draw();
});
byId("theme").onclick = () => applyTheme(otherTheme());
byId("filter").oninput = () => {
  firstShown.runs = 0;
  draw();
};
window.onhashchange = () => {
  firstShown.attempts = 0;
  draw();
  scrollTo(0, 0);
};
applyTheme();
draw();
