// Talks to the hub, and shows what is fetched on request: stacks and profiles.

const POLL_MS = 1000;
const TIMEOUT_MS = 30000; // The hub takes up to half of this to gather stacks.
const SHOWN_STACKS = 10, SHOWN_LAYERS = 20, SHOWN_NOTES = 8;
const BASE = location.origin + location.pathname.replace(/\/?$/, "/"); // Whatever prefix a proxy has put before it.

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Storage is denied in some frames and private windows. Then a choice lasts until the page is closed.
const kept = {};
function keep(store, name, value) {
  if (value !== undefined) kept[name] = value;
  try {
    if (value !== undefined) window[store].setItem(name, value);
    return window[store].getItem(name);
  } catch {
    return kept[name];
  }
}
const token = (value) => keep("sessionStorage", `rankwatch-token ${BASE}`, value);

class Refusal extends Error {
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

async function ask(route, { body, timeoutMs = TIMEOUT_MS } = {}) {
  const headers = { ...(token() && { Authorization: `Bearer ${token()}` }), ...(body && { "Content-Type": "application/json" }) };
  const reply = await fetch(BASE + route, { method: body ? "POST" : "GET", headers, body, signal: AbortSignal.timeout(timeoutMs) });
  if (reply.status === 401) byId("token").hidden = false;
  if (!reply.ok) throw new Refusal(reply.status, (await reply.text()).slice(0, 200));
  return reply.status === 204 || body ? null : reply.json();
}

// Runs a button's request, and says in its panel what went wrong.
async function request(button, panel, waiting, work) {
  button.disabled = true;
  fill(panel, note(waiting));
  try {
    await work();
  } catch (error) {
    const reasons = { 401: "This needs the job's token. Give it at the top of the page, and try again.", 404: "This job's hub doesn't offer that." };
    fill(panel, note(error instanceof Refusal ? reasons[error.status] ?? `The hub says: ${error.message}` : "The hub doesn't answer."));
  }
  button.disabled = false;
}

let stacks = null;

function drawStacks() {
  if (!stacks) return;
  const place = (stack) => stack.where ?? stack.frames[0];
  const fold = (stack) => el("details", {},
    el("summary", {}, el("b", {}, nameRanks(stack.ranks)), ` · ${stack.process}, ${stack.thread ?? "a thread"} · `, el("code", {}, place(stack) ? frameText(place(stack)) : "no Python frame")),
    el("pre", {}, stack.frames.map(frameText).join("\n")));
  fill(byId("stacks"),
    note(`Taken at ${clock(stacks.time)}. Each opens with its innermost frame first.`, stacks.missing.length > 0 && ` No stack came from ${nameRanks(stacks.missing)}.`),
    paged("stacks", stacks.stacks, SHOWN_STACKS, "in groups", (page) => el("div", {}, page.map(fold))));
}

function takeStacks() {
  stacks = null;
  return request(byId("take-stacks"), byId("stacks"), "Asking every rank…", async () => {
    stacks = { ...(await ask("api/v1/stacks")), time: Date.now() / 1e3 };
    drawStacks();
  });
}

let profile = null, profileNotes = [], profileOrder = null;

function drawProfile() {
  byId("profile-filter").hidden = !profile?.length;
  if (!profile) return;
  const wanted = byId("profile-filter").value.trim().toLowerCase(), named = ["rank", "name", "pass"];
  const rows = profile.filter((row) => row.name.toLowerCase().includes(wanted)).sort((a, b) => b[profileOrder] - a[profileOrder]);
  const figures = Object.keys(profile[0] ?? {}).filter((key) => /^calls$|_(seconds|bytes|ratio|percent)$/.test(key) && profile.some((row) => typeof row[key] === "number" && row[key]));
  const writer = (key) => ({ seconds: duration, bytes, ratio: percent })[key.split("_").at(-1)] ?? amount;
  const label = (key) => key.replace(/_(seconds|bytes)$/, "").replace(/_ratio$/, " %").replaceAll("_", " ").replace(/cpu|cuda/, (unit) => unit.toUpperCase());
  const heading = (key) => el("button", { class: "link", "data-order": key }, label(key), key === profileOrder && " ▾");
  const columns = [
    ...named.map((key) => [key, (row) => row[key], key === "rank" ? null : "text"]),
    ...figures.map((key) => [heading(key), (row) => writer(key)(row[key])]),
  ];
  fill(byId("profile"), profileNotes.map((text) => el("p", {}, text)), rows.length
    ? paged("profile", rows, SHOWN_LAYERS, "largest first", (page) => table(columns, page))
    : note(profile.length ? "No layer matches." : "There is no profile."));
}

function takeProfile(fresh) {
  profile = null;
  return request(byId("take-profile"), byId("profile"), fresh ? "Profiling the next steps…" : "Fetching…", async () => {
    if (fresh) await ask("api/v1/profile", { body: "{}" });
    let reply;
    while ((reply = await ask("api/v1/profile")).state === "pending") await pause(POLL_MS);
    profile = reply.rows;
    profileOrder = profile.some((row) => row.cuda_total_seconds) ? "cuda_total_seconds" : "cpu_total_seconds";
    profileNotes = [...(reply.verdicts ?? []), ...(reply.notes ?? [])].slice(0, SHOWN_NOTES);
    drawProfile();
  });
}
