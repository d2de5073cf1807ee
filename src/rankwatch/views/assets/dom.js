// Builds elements. Text only ever becomes a text node, so nothing that a user wrote is read as markup.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

function el(tag, { css, ...attributes } = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  if (css) element.style.cssText = css;
  element.append(...present(children));
  return element;
}

// Changes only what differs, so that focus, a selection, a click under way and an opened fold all survive an update.
function fill(target, ...children) {
  const wanted = [...el("div", {}, children).childNodes];
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
  wanted.forEach((next, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(next);
    else if (old.nodeName !== next.nodeName || old.dataset?.key !== next.dataset?.key) old.replaceWith(next);
    else if (old.nodeType === Node.TEXT_NODE) old.data === next.data || (old.data = next.data);
    else if (old.nodeName !== "CANVAS" && !old.isEqualNode(next)) {
      for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
        if (name === "style") old.style.cssText = next.style.cssText;
        else if (name === "open") continue;
        else if (next.hasAttribute(name)) old.setAttribute(name, next.getAttribute(name));
        else old.removeAttribute(name);
      }
      fill(old, [...next.childNodes]);
    }
  });
}

const note = (...text) => el("p", { class: "muted" }, text);
const facts = (rows) => el("dl", {}, rows.map(([label, value]) => [el("dt", {}, label), el("dd", {}, value)]));
const rankLink = (rank, text = String(rank)) => el("button", { class: "link", "data-rank": rank }, text);

// A column is [heading, cell of a row, class].
function table(columns, rows, attributesOf = () => ({})) {
  const head = el("tr", {}, columns.map(([heading, , kind]) => el("th", { class: kind, scope: "col" }, heading)));
  const td = (content, kind) => el("td", { class: kind, title: kind === "text" && typeof content === "string" && content }, content); // It may be cut.
  const body = rows.map((row) => el("tr", attributesOf(row), columns.map(([, cell, kind]) => td(cell(row), kind))));
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

// Only one page of a list is ever in the document, which keeps a job of any size fluid.
const firstShown = {};

function paged(name, rows, size, order, render) {
  const first = (firstShown[name] ?? 0) < rows.length ? firstShown[name] ?? 0 : 0;
  const last = Math.min(first + size, rows.length);
  const turn = (text, to, off) => el("button", { "data-list": name, "data-first": to, disabled: off }, text);
  return [
    render(rows.slice(first, last)),
    rows.length > size && el("div", { class: "pager" },
      `${whole(first + 1)}–${whole(last)} of ${whole(rows.length)}, ${order}`,
      turn("Previous", Math.max(first - size, 0), !first), turn("Next", last, last === rows.length)),
  ];
}
