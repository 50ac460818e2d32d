// Draws the router and the workers as cards, and the links between them with their KV rates.

const STATE_COLORS = { ready: "good", starting: "warn", restarting: "warn", draining: "warn", "changing role": "warn", removed: "dim" };
const stateColor = (state) => STATE_COLORS[state] ?? "bad";
const MOST_DETAILED_CARDS = 4; // The limit applies to each column.
const MOST_IDLE_LINKS = 36;
const MOST_LABELS = 8;

// Says what a worker has taken over from others, or borrowed from them.
function elasticNote(worker) {
  const notes = [];
  if (worker.borrowed_cores >= 0.05) notes.push(`borrows ${worker.borrowed_cores.toFixed(1)} cores`);
  if (worker.offloaded_tokens_per_s) notes.push(`prefills ${number(worker.offloaded_tokens_per_s)} tok/s`);
  return notes.join(" · ") || "\u00a0"; // The card keeps its height.
}

function workerCard(worker, hasCache) {
  const isDown = worker.state !== "ready";
  const restarts = worker.restarts ? `, ${plural(worker.restarts, "restart")}` : "";
  return html(
    "div",
    { class: `card ${worker.role}${isDown ? " down" : ""}`, "data-name": worker.name, title: worker.address },
    html("div", { class: "row" }, html("b", {}, worker.name), span(stateColor(worker.state), worker.state + restarts)),
    html("div", { class: "row detail" }, span("", plural(worker.requests, "request")), span("", `${number(worker.tokens_per_s)} tok/s`)),
    html("div", { class: "detail" }, meter("busy", worker.busy)),
    html("div", { class: "detail dim", "data-elastic": worker.name }, elasticNote(worker)),
    hasCache ? meter("KV cache", worker.cache_use) : "",
  );
}

function drawFlow(data, latest) {
  const byName = (a, b) => a.name.localeCompare(b.name, "en", { numeric: true });
  const [prefills, decodes] = ["prefill", "decode"].map((role) => data.workers.filter((w) => w.role === role).sort(byName));
  const cards = new Map(data.workers.map((worker) => [worker.name, workerCard(worker, !data.pools)]));
  const router = html(
    "div",
    { class: "card queue", "data-name": "router" },
    html("div", { class: "row" }, html("b", {}, "router"), span(data.trouble ? "bad" : "good", data.trouble ? "not ready" : "ready")),
    data.routers.length > 1 ? html("div", { "data-routers": "" }, `${data.routers.filter((r) => r.is_ready).length} of ${data.routers.length} replicas up`) : "",
    html("div", {}, `${latest?.running ?? 0} running`),
    html("div", {}, `${latest?.waiting ?? 0} waiting`),
    ...(data.pools ? ["prefill"] : prefills.length ? ["prefill", "decode"] : []).map((role) =>
      html("div", { class: "dim", "data-load": role }, `${role} load ${percent(data.role_loads[role])}`)),
    data.totals.role_switches ? html("div", { class: "dim" }, plural(data.totals.role_switches, "role change")) : "",
  );
  byId("flow").classList.toggle("crowded", Math.max(prefills.length, decodes.length) > MOST_DETAILED_CARDS);
  byId("routers").replaceChildren(router);
  byId("prefills").replaceChildren(...prefills.map((worker) => cards.get(worker.name)));
  byId("decodes").replaceChildren(...decodes.map((worker) => cards.get(worker.name)));

  const origin = byId("links").getBoundingClientRect();
  const paths = [], labels = [];
  // On a narrow screen the flow runs downwards. In `connect`, x runs with the flow and y across it.
  const isDownwards = getComputedStyle(byId("flow")).flexDirection === "column";
  const [start, end, side, breadth] = isDownwards ? ["top", "bottom", "left", "width"] : ["left", "right", "top", "height"];
  const onScreen = (x, y) => (isDownwards ? [y, x] : [x, y]);
  // A label sits at `along` of the way, so that those of crossing links do not meet.
  function connect(from, to, classes, width, label, along) {
    const [a, b] = [from.getBoundingClientRect(), to.getBoundingClientRect()];
    const [x1, y1] = [a[end] - origin[start], a[side] + a[breadth] / 2 - origin[side]];
    const [x2, y2] = [b[start] - origin[start], b[side] + b[breadth] / 2 - origin[side]];
    const middle = (x1 + x2) / 2, t = along, u = 1 - t;
    const d = `M${onScreen(x1, y1)}C${onScreen(middle, y1)} ${onScreen(middle, y2)} ${onScreen(x2, y2)}`;
    paths.push(svg("path", { d, class: classes, style: { strokeWidth: width } }));
    if (!label) return;
    const x = u ** 3 * x1 + 3 * u * t * middle + t ** 3 * x2;
    const y = y1 + (y2 - y1) * (3 * u * t * t + t ** 3);
    const [left, top] = onScreen(x, y);
    labels.push(svg("text", { x: left, y: top + 4, "data-link": `${from.dataset.name} ${to.dataset.name}` }, label));
  }

  for (const worker of prefills.length ? prefills : decodes) {
    const classes = worker.state !== "ready" ? "broken" : worker.tokens_per_s ? `busy ${worker.role}` : "";
    connect(router, cards.get(worker.name), classes, 1.5);
  }
  const known = new Map(data.links.map((link) => [`${link.prefill} ${link.decode}`, link]));
  const rates = data.links.map((link) => link.bytes_per_s).sort((a, b) => b - a);
  const count = prefills.length * decodes.length;
  for (const prefill of prefills) {
    for (const [index, decode] of decodes.entries()) {
      const link = known.get(`${prefill.name} ${decode.name}`);
      if (!link && count > MOST_IDLE_LINKS) continue;
      const isBroken = link?.is_broken || prefill.state !== "ready" || decode.state !== "ready";
      const rate = link?.bytes_per_s ?? 0;
      const isLabelled = count <= MOST_LABELS || (rate > 0 && rate >= (rates[MOST_LABELS - 1] ?? 0));
      connect(
        cards.get(prefill.name),
        cards.get(decode.name),
        isBroken ? "broken" : rate ? "busy transfer" : "",
        rate && !isBroken ? 1.5 + (2.5 * rate) / rates[0] : 1.5,
        isLabelled && (isBroken ? "down" : rate ? byteRate(rate) : "idle"),
        decodes.length === 1 ? 0.42 : 0.5 + (index % 2 ? 1 : -1) * (isDownwards ? 0.1 : 0.22),
      );
    }
  }
  byId("links").replaceChildren(...paths, ...labels);
}

function drawNotices(notices) {
  const items = notices.toReversed().map(({ at, worker, state }) =>
    html("li", {}, html("time", {}, clock(at)), `${worker} `, span(stateColor(state), state)));
  byId("notices").replaceChildren(...items);
}
