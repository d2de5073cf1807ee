// Keeps the page's state, follows the job, and wires the controls.

const LOST_AFTER_MS = 10000; // A dead tunnel accepts a request and never answers it.
const saved = JSON.parse(byId("saved").textContent);
let overview = saved?.overview, opened = null, hangSeen = null;

const inSpan = (bySpan) => bySpan?.[byId("span").value] ?? bySpan?.run;

function setState(text, tone, notice) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${tone}` });
  Object.assign(byId("notice"), { textContent: notice ?? "", hidden: !notice });
  document.body.classList.toggle("stale", Boolean(notice));
  const verdict = notice ? text : overview?.verdict.text;
  document.title = present([verdict, overview?.status.run, "rankwatch"]).join(" · ");
}

function showState() {
  const { state, updated_at } = overview.status;
  const ending = { finished: "finished", failed: "cut short" }[state];
  if (saved) setState(`${ending ?? "saved"}, ${moment(updated_at)}`, "plain");
  else if (ending || overview.ended) setState(ending ?? "ended", state === "finished" ? "good" : "critical");
  else setState(state === "starting" ? "starting" : "live", state === "starting" ? "plain" : "info");
}

function draw() {
  if (!overview) return;
  const { status, verdict, ranks } = overview;
  document.querySelector("main").hidden = false;
  fill(byId("run"), status.run);
  fill(byId("verdict"), verdict.text);
  byId("verdict").className = verdict.tone;
  drawFindings(overview);
  byId("starting").hidden = status.steps > 0;
  fill(byId("starting"), `${whole(ranks.length)} of ${status.world_size ? whole(status.world_size) : "the"} ranks have reported, and none has ended a step.`);
  byId("measured").hidden = !status.steps;
  byId("requests").hidden = Boolean(saved) || (overview.ended && !stacks && !profile);
  byId("span").hidden = !overview.pace.recent;
  if (status.steps) {
    const pace = inSpan(overview.pace), history = inSpan(overview.gauges.history);
    const from = pace.start || history?.start || status.started_at;
    const times = { from, to: status.state === "finished" && pace.start ? endOf(pace) : status.updated_at };
    drawThroughput(overview, pace, times);
    drawRanks(overview);
    heatChart(byId("heat"), { ...times, heat: inSpan(overview.heat), series: pace, ranks: status.world_size, onRank: openRank });
    drawGauges(overview, history, times);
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
    const news = await ask(`page/overview?after=${overview?.status.updated_at ?? 0}`, { timeoutMs: LOST_AFTER_MS });
    overview = news ?? overview;
    if (news) await fetchRank();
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
    if (news) draw();
    const hang = news?.findings.find((finding) => finding.kind === "hang" && finding.state === "open");
    if (hang && hang.id !== hangSeen && !news.ended) {
      hangSeen = hang.id;
      takeStacks();
    }
    await pause(POLL_MS);
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
  draw();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const chooseTheme = (theme) => setTheme(keep("localStorage", "rankwatch-theme", theme) ?? (prefersDark.matches ? "dark" : "light"));

function useToken(text) {
  const valid = /^[!-~]+$/.test(text); // Anything else can't be sent in a header.
  if (valid) token(text);
  byId("token").hidden = valid;
}

function readTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!given) return;
  useToken(given);
  history.replaceState(null, "", location.pathname);
}

document.addEventListener("click", ({ target }) => {
  const { rank, list, first, order } = target.closest("[data-rank], [data-list], [data-order]")?.dataset ?? {};
  if (rank) openRank(+rank);
  if (list) firstShown[list] = +first;
  if (order) profileOrder = order;
  if (list || order) draw();
});
byId("token").onsubmit = (event) => {
  event.preventDefault();
  useToken(event.target.querySelector("input").value.trim());
};
byId("theme").onclick = () => chooseTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
byId("close").onclick = () => byId("detail").close();
byId("detail").onclose = () => (opened = byId("detail").open ? opened : null);
byId("take-stacks").onclick = takeStacks;
byId("take-profile").onclick = () => takeProfile(true);
byId("last-profile").onclick = () => takeProfile(false);
byId("filter").oninput = byId("profile-filter").oninput = byId("span").onchange = window.onresize = draw;
prefersDark.onchange = () => chooseTheme();
window.onhashchange = readTokenFromAddress;

if (saved) byId("span").value = "run";
readTokenFromAddress();
chooseTheme();
if (saved) showState();
else follow();
