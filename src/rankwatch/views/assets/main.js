// Keeps the page's state, follows the job, and wires the controls.

// A dead SSH tunnel accepts a request and never answers it, so only a timeout shows the loss.
const LOST_AFTER_MS = 10000;
const saved = JSON.parse(byId("saved").textContent);
let overview = saved?.overview, opened = null, hangSeen = null;

const inSpan = (bySpan) => bySpan?.[byId("span").value] ?? bySpan?.run;

function setState(text, tone, notice) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${tone}` });
  Object.assign(byId("notice"), { textContent: notice ?? "", hidden: !notice });
  document.body.classList.toggle("stale", Boolean(notice));
  const verdict = notice ? text : overview?.end ? `Job ${overview.end.text}` : overview?.verdict.text;
  document.title = present([verdict, overview?.status.run, "rankwatch"]).join(" · ");
}

function showState() {
  const { status: { state, ending }, end } = overview;
  const word = { finished: "finished", cancelled: "stopped", hung: "hung", failed: "failed" }[ending?.outcome] ?? { finished: "finished", failed: "cut short" }[state];
  if (saved) setState(`${word ?? "last seen"}, ${moment(end.at)}`, end.tone);
  else if (word || overview.ended) setState(word ?? "ended", end?.tone ?? (state === "finished" ? "good" : "critical"));
  else setState(state === "starting" ? "starting" : "live", state === "starting" ? "plain" : "info");
}

// How and when the job ended comes first, above whatever was wrong with it.
function drawEnd({ end, status, findings }) {
  byId("end").hidden = !end;
  byId("verdict").hidden = Boolean(end) && !findings.some((finding) => finding.state === "open" && finding.severity !== "info");
  if (!end) return;
  fill(byId("end"),
    el("h1", { class: end.tone }, `The job ${end.text} on ${fullMoment(end.at)}`),
    note(`It had run for ${duration(Math.max(end.at - status.started_at, 0))}, and made ${plural(status.steps, "step")}.`,
      status.paused_seconds > 0 && ` It made none in the last ${duration(status.paused_seconds)}, from ${clock(end.at - status.paused_seconds)} on.`,
      byId("verdict").hidden && " No fault was open.",
      !end.is_known && " No ending was recorded: either it was still running when this was written, or it was killed together with its monitor."));
}

function draw() {
  if (!overview) return;
  const { status, verdict, ranks } = overview;
  document.querySelector("main").hidden = false;
  fill(byId("run"), status.run);
  fill(byId("verdict"), verdict.text);
  byId("verdict").className = verdict.tone;
  drawEnd(overview);
  drawFindings(overview);
  drawAttempts(overview);
  drawAdvice(overview);
  byId("starting").hidden = status.steps > 0;
  fill(byId("starting"), `${whole(ranks.length)} of ${status.world_size ? whole(status.world_size) : "the"} ranks have reported, and none has ended a step.`);
  byId("measured").hidden = !status.steps;
  byId("span").hidden = !overview.pace.recent;
  if (status.steps) {
    const pace = inSpan(overview.pace), history = inSpan(overview.gauges.history);
    const from = pace.start || history?.start || status.started_at;
    const times = { from, to: status.state === "finished" && pace.start ? endOf(pace) : overview.end?.at ?? status.updated_at };
    drawThroughput(overview, pace, times);
    drawRanks(overview);
    drawFigures(overview, pace, times);
    heatChart(byId("heat"), { ...times, heat: inSpan(overview.heat), series: pace, ranks: status.world_size, onRank: openRank });
    drawGauges(overview, history, times);
    drawNetwork(overview, history, times);
  }
  drawStacks();
  drawProfile();
  if (opened) drawDetail(overview, opened.rank, inSpan(opened.series));
}

async function fetchRank() {
  const shown = opened;
  if (!shown || !overview.ranks.some((row) => row.rank === shown.rank)) return;
  if (saved) shown.series = saved.ranks[shown.rank];
  else if (!overview.ended) shown.series = await ask(`page/rank?rank=${shown.rank}`).catch(() => shown.series);
}

async function openRank(rank) {
  opened = { rank };
  byId("tip").hidden = true;
  if (!byId("detail").open) byId("detail").showModal();
  draw();
  await fetchRank();
  draw();
}

async function poll() {
  try {
    const fetchedAt = performance.now();
    const news = await ask(`page/overview?after=${overview?.status.updated_at ?? 0}`, { timeoutMs: LOST_AFTER_MS });
    overview = news ?? overview;
    if (news) await Promise.all([fetchRank(), followProfile(news.profile, fetchedAt)]);
    return { answered: true, news };
  } catch (error) {
    const since = overview ? ` This is the job as it was at ${clock(overview.status.updated_at)}.` : "";
    if (error.status === 401) setState("locked", "plain");
    else if (overview?.status.state === "finished") overview.ended = true;
    else setState("connection lost", "critical", `The hub doesn't answer, and the page keeps trying.${since} If it has ended, run: rankwatch report`);
    return { answered: false };
  }
}

async function follow() {
  while (!overview?.ended) {
    const { answered, news } = await poll();
    if (answered) showState();
    if (news || overview?.ended) draw();
    const hang = news?.findings.find((finding) => finding.kind === "hang" && finding.state === "open");
    if (hang && hang.id !== hangSeen && !news.ended) {
      hangSeen = hang.id;
      takeStacks();
    }
    await pause(POLL_MS);
  }
}

function chooseTheme(theme) {
  applyTheme(theme);
  draw(); // A canvas doesn't follow the style sheet.
}

function readTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!given || saved) return;
  if (SENDABLE.test(given)) token(given); // At once, so that the first request has it.
  checkToken(given);
  history.replaceState(null, "", location.pathname);
}

document.addEventListener("click", ({ target }) => {
  const { rank, list, first, order } = target.closest("[data-rank], [data-list], [data-order]")?.dataset ?? {};
  if (rank) openRank(+rank);
  if (list) firstShown[list] = +first;
  if (list) draw();
  if (order) sortProfile(order);
  if (target.matches("[data-copy]")) copyChange(target);
  if (target.id === "get-trace") downloadTrace();
});
byId("token").onsubmit = async (event) => {
  event.preventDefault();
  if (await checkToken(event.target.querySelector("input").value.trim())) resumeAfterToken();
};
byId("theme").onclick = () => chooseTheme(otherTheme());
byId("close").onclick = () => byId("detail").close();
byId("detail").onclose = () => (opened = byId("detail").open ? opened : null);
byId("take-stacks").onclick = takeStacks;
byId("take-profile").onclick = takeProfile;
byId("last-profile").onclick = showLastProfile;
byId("profile-order").onclick = () => changeProfileView({ sort: null });
byId("profile-rank").onchange = ({ target }) => changeProfileView({ rank: target.value });
byId("profile-filter").oninput = () => changeProfileView({});
byId("filter").oninput = () => {
  firstShown.ranks = 0;
  draw();
};
byId("span").onchange = window.onresize = draw;
prefersDark.onchange = () => chooseTheme();
window.onhashchange = readTokenFromAddress;

if (saved) byId("span").value = "run";
if (saved?.profile.state === "ready") showProfile(saved.profile);
else profile.message = saved?.profile.notes[0];
readTokenFromAddress();
chooseTheme();
if (saved) showState();
else follow();
