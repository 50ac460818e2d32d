// These helpers make elements and format figures. Text enters the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (classes, text) => html("span", { class: classes }, text);
const swatch = (color, text) => html("span", { class: color }, html("i"), text);
// Messages mark commands with backticks, as they do in a terminal.
const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

const percent = (share) => `${Math.round(100 * share)}%`;
const clock = (at) => new Date(1000 * at).toLocaleTimeString([], { hourCycle: "h23" });
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function number(value) {
  if (value >= 1e6) return `${+(value / 1e6).toPrecision(3)}M`;
  if (value >= 1e4) return `${+(value / 1e3).toPrecision(3)}k`;
  return String(value >= 10 ? Math.round(value) : +value.toFixed(1));
}

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds >= 7200) return `${number(seconds / 3600)} h`;
  if (seconds >= 120) return `${number(seconds / 60)} min`;
  return seconds >= 1 ? `${+seconds.toPrecision(3)} s` : `${number(1000 * seconds)} ms`;
}

function byteRate(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log10(bytes) / 3), 0), 3);
  return `${number(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}/s`;
}

function meter(label, share, text = percent(share)) {
  const bar = html("span", { class: "bar" }, html("i", { style: { width: `${100 * share}%` } }));
  return html("div", { class: "meter" }, html("span", {}, label), bar, html("span", {}, text));
}
