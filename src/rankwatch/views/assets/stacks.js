// Every rank's stacks, fetched on request.

const SHOWN_STACKS = 10;

let stacks = null, stacksNews = null, takingStacks = false;

function drawStacks() {
  byId("take-stacks").disabled = takingStacks || Boolean(overview.ended);
  byId("stacks-panel").hidden = Boolean(overview.ended) && !stacks;
  if (!stacks) return fill(byId("stacks"), note(stacksNews ?? "Where every rank is now, with identical stacks grouped."));
  const place = (stack) => stack.where ?? stack.frames[0];
  const fold = (stack) => el("details", {},
    el("summary", {}, el("b", {}, nameRanks(stack.ranks)), ` · ${stack.process}, ${stack.thread ?? "a thread"} · `, el("code", {}, place(stack) ? frameText(place(stack)) : "no Python frame")),
    el("pre", {}, stack.frames.map(frameText).join("\n")));
  fill(byId("stacks"),
    el("p", { hidden: !stacksNews }, stacksNews),
    note(`Taken at ${clock(stacks.time)}. Each opens with its innermost frame first.`, stacks.missing.length > 0 && ` No stack came from ${nameRanks(stacks.missing)}.`),
    paged("stacks", stacks.stacks, SHOWN_STACKS, "in groups", (page) => el("div", {}, page.map(fold))));
}

// Keep the shown stacks until newer ones arrive, since they may be the last that the job gives.
async function takeStacks() {
  [takingStacks, stacksNews] = [true, "Asking every rank…"];
  drawStacks();
  try {
    [stacks, stacksNews] = [{ ...(await ask("api/v1/stacks")), time: Date.now() / 1e3 }, null];
  } catch (error) {
    stacksNews = explain(error);
  }
  takingStacks = false;
  drawStacks();
}
