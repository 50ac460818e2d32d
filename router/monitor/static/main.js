// Asks the router once a second, and draws the header and the tiles.

const HISTORY_S = 900;
let data = null, samples = [], isPaused = false, shownBanner = "";

function setHealth(text, color, banner = "") {
  Object.assign(byId("health"), { textContent: text, className: `pill ${color}` });
  // A redraw would clear the selection of someone who is copying its command.
  if (banner !== shownBanner) byId("banner").replaceChildren(...withCode(banner));
  shownBanner = banner;
  byId("banner").hidden = !banner;
  document.title = [data?.name, text, "kvbaton"].filter(Boolean).join(" · ");
}

function drawHeader() {
  const down = data.workers.filter((worker) => !["ready", "changing role"].includes(worker.state));
  const broken = data.links.filter((link) => link.is_broken);
  const faults = [...down.map((w) => `${w.name}: ${w.state}.`), ...broken.map((l) => `No handoff from ${l.prefill} to ${l.decode}.`)];
  if (data.trouble) setHealth("not ready", "bad", data.trouble);
  else if (faults.length) setHealth("degraded", "warn", `${faults.slice(0, 5).join(" ")} See \`cluster status\`.`);
  else setHealth("healthy", "good");
  const hasPrefill = data.workers.some((worker) => worker.role === "prefill");
  const via = data.pools ? "pooling" : hasPrefill ? `KV over ${data.transport}` : "colocated";
  byId("name").textContent = data.name;
  byId("key-form").hidden = !data.has_tenants;
  byId("tenant").textContent = data.has_tenants && data.tenant ? `of ${data.tenant}` : "";
  byId("about").textContent = `${data.model} · ${via} · dispatcher up ${duration(Math.round(data.now - data.started_at))}`;
}

function drawTiles(latest) {
  const totals = data.totals;
  const ofPooling = [
    ["Input", `${number(latest?.prompt_tokens_per_s ?? 0)} tok/s`, `${number(totals.prompt_tokens)} in all`],
    ["Latency, p50", duration(latest?.first_token_p50_s ?? null), `p95 ${duration(latest?.first_token_p95_s ?? null)}`],
  ];
  const ofGenerating = [
    ["Output", `${number(latest?.output_tokens_per_s ?? 0)} tok/s`, `prompts ${number(latest?.prompt_tokens_per_s ?? 0)} tok/s`],
    ["First token, p50", duration(latest?.first_token_p50_s ?? null), `p95 ${duration(latest?.first_token_p95_s ?? null)}`],
    ["Gap between tokens, p50", duration(latest?.gap_p50_s ?? null), `p99 ${duration(latest?.gap_p99_s ?? null)}`],
    ["Decode KV cache", percent(latest?.cache_use ?? 0), `prefix hits ${percent(totals.cached_tokens / totals.prompt_tokens || 0)}`],
  ];
  const tiles = [
    ...(data.pools ? ofPooling : ofGenerating),
    ["Finished", number(totals.finished), `${number(totals.resumed)} resumed on the way`],
    ["Failed", number(totals.failed), `${number(totals.refused)} refused`, totals.failed ? "bad" : ""],
  ];
  byId("tiles").replaceChildren(...tiles.map(([title, value, note, color = ""]) =>
    html("div", { class: "panel", "data-tile": title }, span("dim", title), html("b", { class: color }, value), span("dim", note))));
}

const redrawCharts = () => data && drawCharts(samples, data.now, Number(byId("span").value));

function draw() {
  if (!data) return;
  if (data.pools) adaptChartsToPooling();
  drawTiles(samples.at(-1));
  drawStages(data.requests);
  drawNotices(data.notices);
  drawFlow(data, samples.at(-1));
  redrawCharts();
  if (data.tenant) drawTimeline(data.requests, data.now, byId("align").checked);
  else byId("timeline").replaceChildren(span("dim", "Enter a tenant's API key above to see that tenant's requests."));
}

// A header holds bytes, and the router compares them with the key's UTF-8.
const keyHeader = () => ({ "x-api-key": String.fromCharCode(...new TextEncoder().encode(byId("key").value)) });

async function poll() {
  let fresh = null;
  try {
    const response = await fetch(`dashboard/data?after=${samples.at(-1)?.at ?? 0}`, { headers: keyHeader(), signal: AbortSignal.timeout(5000) });
    if (response.ok) fresh = await response.json();
  } catch {
    // The router is away, and the page reports that.
  }
  document.querySelector("main").classList.toggle("stale", !fresh);
  if (!fresh) {
    const since = data ? ` These figures are from ${clock(data.now)}.` : "";
    return setHealth("unreachable", "bad", `The router does not answer.${since} The page keeps trying.`);
  }
  if (isPaused) return;
  data = fresh;
  samples = [...samples, ...data.samples].filter((sample) => sample.at > data.now - HISTORY_S);
  drawHeader();
  draw();
}

async function keepPolling() {
  try {
    if (!isPaused) await poll();
  } finally {
    setTimeout(keepPolling, 1000);
  }
}

makeCharts(redrawCharts);
byId("stage-legend").append(...STAGES.map((stage) => swatch(stage, stage)));
byId("span").onchange = byId("align").onchange = byId("timeline").onscrollend = window.onresize = draw;
byId("key-form").onsubmit = (event) => event.preventDefault(); // The next poll sends the key.
byId("pause").onclick = ({ target }) => {
  isPaused = !isPaused;
  target.setAttribute("aria-pressed", isPaused);
  target.textContent = isPaused ? "Resume" : "Pause";
  if (isPaused) setHealth("paused", "dim");
};
// A click alone is not enough, because a redraw between press and release would swallow it.
byId("timeline").onpointerdown = byId("timeline").onclick = ({ target }) => {
  const row = target.closest("tbody tr");
  if (row) chooseRequest(row.dataset.id);
};
keepPolling();
