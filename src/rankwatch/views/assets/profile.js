// The profile by layer. The hub knows whether one is pending, so a reload and a second viewer see the same.

const SHOWN_LAYERS = 40, SHOWN_NOTES = 8;
const INDENT_PIXELS = 14;
const TRACE_TIMEOUT_MS = 600000; // A trace is up to 50 MB, and may come through a slow tunnel.
const ALL_RANKS = "all";

// A figure is [field, heading, how it is written, tooltip]. The headings are those of torch's table.
const figuresOf = (unit, name, time) => [
  [`${unit}_total_seconds`, `${name} total`, duration, `${time}, with the rows inside, summed over the profiled steps`],
  ...(unit === "cpu" ? [["cpu_total_ratio", "CPU total %", share, "CPU total, as a share of the profiled steps' time"]] : []),
  [`self_${unit}_seconds`, `Self ${name}`, duration, `${time}, without the rows inside, summed over the profiled steps`],
  [`self_${unit}_ratio`, `Self ${name} %`, share, `Self ${name}, as a share of all rows' together`],
  [`${unit}_avg_seconds`, `${name} avg`, duration, `${name} total for one call`],
  [`${unit}_memory_bytes`, `${name} mem`, bytes, "Allocated less freed, with the rows inside"],
  [`self_${unit}_memory_bytes`, `Self ${name} mem`, bytes, "Allocated less freed, without the rows inside"],
];
const PROFILE_FIGURES = [
  ...figuresOf("cuda", "CUDA", "Time of the kernels and copies that it launched"),
  ...figuresOf("cpu", "CPU", "Wall time on the host"),
  ["calls", "calls", whole, "In all profiled steps"],
];

const profile = {
  table: null, // The table that is shown. It stays until another table replaces it.
  progress: {}, // The state of profile requests, from the latest overview.
  message: null, // What became of this viewer's last click.
  rank: null,
  sort: null, // {field, descending}, or null for the model's order.
  askedAt: -Infinity, // When this viewer's request was accepted. An overview that was fetched before lacks it.
  isAsking: false,
  needsToken: false,
};

function showProfile(table) {
  const ranks = table.windows.map((own) => String(own.rank));
  if (![...ranks, ALL_RANKS].includes(profile.rank)) profile.rank = String(table.differences[0]?.rank ?? ranks[0]);
  profile.table = table;
  firstShown.profile = 0;
}

function changeProfileView(change) {
  Object.assign(profile, change);
  firstShown.profile = 0;
  drawProfile();
}

// A first click puts the largest first, or names from A to Z. A second one reverses that.
function sortProfile(field) {
  const descending = profile.sort?.field === field ? !profile.sort.descending : !["rank", "name", "pass"].includes(field);
  changeProfileView({ sort: { field, descending } });
}

function profileRows() {
  const { table, rank, sort } = profile, wanted = byId("profile-filter").value.trim().toLowerCase();
  const rows = table.rows.filter((row) => [ALL_RANKS, String(row.rank)].includes(rank) && row.name.toLowerCase().includes(wanted));
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a ?? 0) - (b ?? 0));
  return sort ? rows.sort((a, b) => (sort.descending ? -1 : 1) * compare(a[sort.field], b[sort.field])) : rows;
}

function coverage({ windows }) {
  const ranksBySteps = new Map();
  for (const own of windows.filter((each) => [ALL_RANKS, String(each.rank)].includes(profile.rank))) {
    const last = own.first_step + own.steps - 1;
    const steps = own.steps === 1 ? `step ${whole(last)}` : `the ${own.steps} steps ${whole(own.first_step)}–${whole(last)}`;
    ranksBySteps.set(steps, [...(ranksBySteps.get(steps) ?? []), own.rank]);
  }
  const parts = [...ranksBySteps].map(([steps, ranks]) => `${steps} of ${nameRanks(ranks)}`);
  return `Times are sums over ${parts.join(", and over ")}. Profiled steps run slower than the rest.`;
}

function layerTable(rows) {
  const { sort, table: { rows: every } } = profile;
  const heading = (field, text, title) => el("button", { class: "link", "data-order": field, title: `${title}. Click to sort.` },
    text, sort?.field === field && (sort.descending ? " ▾" : " ▴"));
  const name = (row) => el("span", { class: "layer", title: row.name, css: `padding-left: ${sort ? 0 : INDENT_PIXELS * row.depth}px` }, row.name);
  const columns = [
    ...(profile.rank === ALL_RANKS ? [[heading("rank", "rank", "The rank"), (row) => row.rank]] : []),
    [heading("name", "layer", "The module's path in the model. A * stands for numbered siblings, added up"), name, "name"],
    [heading("pass", "pass", "Forward or backward"), (row) => row.pass, "text"],
    ...PROFILE_FIGURES.filter(([field]) => every.some((row) => row[field]))
      .map(([field, text, write, title]) => [heading(field, text, title), (row) => write(row[field])]),
  ];
  const order = !sort ? "in the model's order" : sort.descending ? "descending" : "ascending";
  return paged("profile", rows, SHOWN_LAYERS, order, (page) => table(columns, page, (row) => ({ class: row.pass })));
}

function traceLine({ trace }) {
  return trace && note("The trace, for ui.perfetto.dev, is ", el("code", {}, trace), ". ",
    !overview.ended && el("button", { id: "get-trace", class: "link" }, "Download it"));
}

function drawProfile() {
  const { table: shown, progress, message } = profile, waiting = !overview.ended && progress.waiting;
  const newer = shown && !overview.ended && progress.shown_id && progress.shown_id !== shown.id && "There is a newer profile: press Show the last.";
  const news = present([message, waiting, progress.problem, !waiting && newer]);
  byId("profile-panel").hidden = Boolean(overview.ended) && !shown && !news.length;
  byId("take-profile").hidden = byId("last-profile").hidden = Boolean(saved);
  byId("take-profile").disabled = Boolean(profile.isAsking || waiting || overview.ended);
  byId("profile-filter").hidden = byId("profile-rank").hidden = !shown;
  byId("profile-order").hidden = !shown || !profile.sort;
  fill(byId("profile-news"), news.map((text) => el("p", {}, text)));
  if (!shown) return fill(byId("profile-table"), !news.length && note("Time by layer. The few steps that are profiled run slower."));
  const slower = new Set(shown.differences.map((difference) => difference.rank));
  fill(byId("profile-rank"),
    shown.windows.map(({ rank }) => el("option", { value: rank }, `rank ${rank}${slower.has(rank) ? " (slower)" : ""}`)),
    el("option", { value: ALL_RANKS }, "all ranks"));
  byId("profile-rank").value = profile.rank;
  const rows = profileRows(), more = shown.verdicts.length - SHOWN_NOTES;
  fill(byId("profile-table"),
    el("div", {},
      shown.verdicts.slice(0, SHOWN_NOTES).map((text) => el("p", { class: "differs warning" }, text)),
      more > 0 && note(`And ${plural(more, "more rank")}, marked as slower in the list of ranks.`),
      shown.notes.map((text) => el("p", {}, text)),
      note(coverage(shown))),
    el("div", {}, rows.length ? layerTable(rows) : note("No layer matches.")),
    traceLine(shown));
}

// Throws if the hub doesn't answer. Returns whether it has a profile.
async function fetchProfile() {
  const table = await ask("api/v1/profile?last=1");
  if (table.state === "ready" && table.id !== profile.table?.id) showProfile(table);
  return table.state === "ready";
}

// Updates the request state from an overview. A periodic profile doesn't replace a table that someone may be reading.
async function followProfile(progress, fetchedAt) {
  if (fetchedAt < profile.askedAt) return;
  const before = profile.progress;
  if (progress.asked_id !== before.asked_id) profile.message = null;
  if (before.waiting && progress.asked_id == null) profile.message = "The hub was restarted and lost the request. Ask again.";
  profile.progress = progress;
  const isNew = progress.shown_id != null && progress.shown_id !== profile.table?.id;
  const isDue = !profile.table || progress.shown_id === progress.asked_id || overview.ended;
  if (isNew && isDue) await fetchProfile().catch(() => {}); // The next overview tries again.
}

async function takeProfile() {
  Object.assign(profile, { isAsking: true, message: null });
  drawProfile();
  try {
    const { id, waiting } = await ask("api/v1/profile", { body: "{}" });
    Object.assign(profile, { askedAt: performance.now(), progress: { asked_id: id, waiting, shown_id: profile.progress.shown_id } });
  } catch (error) {
    if (error.status !== 409) profile.message = explain(error); // Another viewer's request is shown with the next overview.
    profile.needsToken = error.status === 401;
    if (profile.needsToken) byId("token").querySelector("input").focus();
  }
  profile.isAsking = false;
  drawProfile();
}

function resumeAfterToken() {
  if (!profile.needsToken) return;
  Object.assign(profile, { needsToken: false, message: null });
  drawProfile();
  byId("take-profile").focus();
}

async function showLastProfile() {
  try {
    profile.message = (await fetchProfile()) ? null : "There is no profile yet.";
  } catch (error) {
    profile.message = !overview.ended ? explain(error)
      : `The job has ended. ${profile.table ? "This is the last profile that the page got." : "Try: rankwatch profile --show"}`;
  }
  drawProfile();
}

// Downloads the trace with fetch, since a plain link can't carry the token.
async function downloadTrace() {
  const { id, trace } = profile.table;
  profile.message = "Fetching the trace…";
  drawProfile();
  try {
    const href = URL.createObjectURL(await (await send(`api/v1/profile/trace?id=${id}`, { timeoutMs: TRACE_TIMEOUT_MS })).blob());
    el("a", { href, download: trace.split("/").at(-1) }).click();
    setTimeout(() => URL.revokeObjectURL(href), TIMEOUT_MS);
    profile.message = null;
  } catch (error) {
    profile.message = error.status === 404 ? "The run folder no longer has that trace." : explain(error);
  }
  drawProfile();
}
