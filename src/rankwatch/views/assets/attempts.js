// A run's attempts: where its time went, one timeline of them all, and a table.

const USES = ["useful", "startup", "redone", "stopped", "checkpoint", "waiting"];
const OUTCOME_TONES = { running: "info", finished: "good", failed: "critical", hung: "critical", cancelled: "warning" };
const SPAN_NAMES = { startup: "start-up", useful: "training", redone: "redone", stopped: "stopped" };
const AXIS_TICKS = 5;
const LABEL_RATIO = 0.025; // An attempt that has less of the timeline than this has no room for its number.

const secondsOf = (run, use) => (use === "useful" ? run.useful_seconds : run.lost_seconds[use]);
const wholeSeconds = (run) => USES.reduce((sum, use) => sum + secondsOf(run, use), 0);
const swatch = (use, text) => el("span", {}, el("i", { class: `use-${use}` }), text);
const outcomePill = (outcome) => el("span", { class: `pill ${OUTCOME_TONES[outcome] ?? "plain"}` }, outcome);

function timeBar(run) {
  const all = wholeSeconds(run);
  const part = (use) => el("i", { class: `use-${use}`, css: `width: ${(100 * secondsOf(run, use)) / all}%`, title: `${use} ${duration(secondsOf(run, use))}` });
  return el("div", { class: "uses" }, USES.filter((use) => secondsOf(run, use) > 0).map(part));
}

function timeline(run) {
  const attempts = run.attempt_details, from = run.started_at, length = Math.max(run.ended_at - from, 1e-3);
  const place = (start, end) => `left: ${(100 * (start - from)) / length}%; width: ${(100 * (end - start)) / length}%`;
  const spans = attempts.map((each, index) => {
    const idleUntil = attempts[index + 1]?.started_at ?? (each.lost_seconds.stopped > 0 ? each.ended_at : each.trained_until);
    const bounds = [each.started_at, each.first_step_at, each.kept_until, each.trained_until, idleUntil];
    return Object.entries(SPAN_NAMES).map(([use, name], at) => bounds[at + 1] > bounds[at] && el("i", {
      class: `use-${use}`,
      css: place(bounds[at], bounds[at + 1]),
      title: `Attempt ${each.number}: ${name} for ${duration(bounds[at + 1] - bounds[at])}, from ${moment(bounds[at])}`,
    }));
  });
  const label = (each) => el("span", { class: OUTCOME_TONES[each.outcome], css: place(each.started_at, each.ended_at), title: `Attempt ${each.number}: ${each.outcome}` },
    each.ended_at - each.started_at > LABEL_RATIO * length && `${each.number} ${each.outcome}`);
  const tick = (time) => (length > 86400 ? `${day(time)}, ${clock(time, false)}` : clock(time, length < 3600));
  return el("div", { class: "timeline", role: "img", "aria-label": `A timeline of ${plural(run.attempts, "attempt")}. The table below has the same figures.` },
    el("div", { class: "labels" }, attempts.map(label)),
    el("div", { class: "spans" }, spans),
    el("div", { class: "axis" }, Array.from({ length: AXIS_TICKS }, (_, index) => el("span", {}, tick(from + (length * index) / (AXIS_TICKS - 1))))));
}

function resumedFrom({ resumed_attempt: number, resumed_step: step, steps }) {
  if (number == null) return steps ? "unknown" : UNKNOWN;
  return number ? `attempt ${number}, step ${whole(step)}` : "the beginning";
}

// `linkOf` gives the address of an attempt's own page, if it has one.
function attemptsView(run, linkOf = () => null) {
  const folder = (each) => each.folder.split("/").at(-1);
  const columns = [
    ["attempt", (each) => whole(each.number)],
    ["folder", (each) => (linkOf(each) ? el("a", { href: linkOf(each) }, folder(each)) : folder(each)), "text"],
    ["started", (each) => moment(each.started_at), "text"],
    ["outcome", (each) => [outcomePill(each.outcome), !each.end_was_seen && each.outcome !== "running" && " no end was recorded"], "text"],
    ["resumed from", resumedFrom, "text"],
    ["commit", (each) => each.commit?.slice(0, 12) ?? UNKNOWN, "text"],
    ["time", (each) => duration(each.ended_at - each.started_at)],
    ["ranks", (each) => whole(each.world_size)],
    ["steps", (each) => whole(each.steps)],
    ["redone", (each) => whole(each.redone_steps)],
  ];
  return [
    el("div", { class: "bar" }, el("h2", {}, plural(run.attempts, "attempt")),
      el("div", { class: "legend" }, Object.entries(SPAN_NAMES).map(([use, name]) => swatch(use, name)))),
    timeline(run),
    paged("attempts", run.attempt_details, 20, "oldest first", (rows) => table(columns, rows)),
  ];
}

// On the page of one launch, if its run has more attempts than one.
function drawAttempts({ history: run }) {
  byId("attempts").hidden = !run;
  if (!run) return;
  const [heading, line, list] = attemptsView(run); // The list is folded, so that the ranks stay on the first screen.
  const summary = `Goodput is ${percent(run.goodput_ratio)} over all of them. The rest of this page is about one launch.`;
  fill(byId("attempts"), heading, line, el("details", { "data-key": "attempts" }, el("summary", {}, summary), list));
}
