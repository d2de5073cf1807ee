// Talks to the hub, and keeps the job's token.

const POLL_MS = 1000;
const TIMEOUT_MS = 30000; // The hub takes up to half of this to gather stacks.
const SENDABLE = /^[!-~]+$/; // Anything else can't be sent in a header.
const WRONG_TOKEN = "That is not this job's token.";
const BASE = location.origin + location.pathname.replace(/\/?$/, "/"); // Whatever prefix a proxy has put before it.

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const token = (value) => keep("sessionStorage", `rankwatch-token ${BASE}`, value);

class Refusal extends Error {
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

async function send(route, { body, timeoutMs = TIMEOUT_MS, secret = token() } = {}) {
  const headers = { ...(secret && { Authorization: `Bearer ${secret}` }), ...(body && { "Content-Type": "application/json" }) };
  const reply = await fetch(BASE + route, { method: body ? "POST" : "GET", headers, body, signal: AbortSignal.timeout(timeoutMs) });
  if (reply.status === 401 && secret === token()) { // Else the user has given another since this was sent.
    byId("token").hidden = false;
    if (secret) refuseToken(WRONG_TOKEN);
  }
  if (!reply.ok) throw new Refusal(reply.status, (await reply.text()).slice(0, 200).trim());
  return reply;
}

async function ask(route, options) {
  const reply = await send(route, options);
  return reply.status === 204 ? null : reply.json();
}

function explain(error) {
  const reasons = { 401: "This needs the job's token. Give it at the top of the page, and try again.", 404: "This job's hub doesn't offer that." };
  return error instanceof Refusal ? reasons[error.status] ?? `The hub says: ${error.message}` : "The hub doesn't answer.";
}

function refuseToken(why) {
  byId("token").hidden = false;
  fill(byId("token-problem"), why);
}

// The form closes only once the hub has accepted the token. Returns whether it has.
async function checkToken(text) {
  try {
    if (!SENDABLE.test(text)) throw new Refusal(401, "");
    await send("page/token", { secret: text });
  } catch (error) {
    refuseToken(error.status === 401 ? WRONG_TOKEN : `The token couldn't be checked. ${explain(error)}`);
    return false;
  }
  token(text);
  fill(byId("token-problem"));
  byId("token").hidden = true;
  return true;
}
