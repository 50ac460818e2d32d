// Recent requests: a row for each, with a bar for every stage that it went through.

const STAGES = ["queue", "prefill", "transfer", "decode"];
const OUTCOMES = { running: ["running", ""], stop: ["done", "good"], length: ["done (length)", "good"], abort: ["hung up", "dim"], error: ["failed", "bad"] };
const ROW_PX = 22, ROWS_IN_VIEW = 17; // Both values must match page.css.
let chosenRequest = null;

function spansOf(request, now) {
  return request.stages.map(([stage, from], index) => ({ stage, from, to: request.stages[index + 1]?.[1] ?? request.ended_at ?? now }));
}

function drawStages(requests) {
  const spans = requests.filter((request) => request.ended_at).map((request) => spansOf(request));
  const means = STAGES.map((stage) =>
    spans.flat().reduce((sum, part) => sum + (part.stage === stage ? part.to - part.from : 0), 0) / spans.length);
  const total = means.reduce((a, b) => a + b);
  byId("stages").replaceChildren(...STAGES.map((stage, index) =>
    html("div", { class: stage }, meter(stage, means[index] / total || 0, duration(spans.length ? means[index] : null)))));
}

function chooseRequest(id) {
  chosenRequest = id;
  byId("selected").hidden = false;
  byId("selected").replaceChildren("Its story, from every log: ", html("code", {}, `cluster logs --request ${id}`));
}

function drawTimeline(requests, now, isAligned) {
  if (!requests.length) return byId("timeline").replaceChildren(html("span", { class: "dim" }, ...withCode("No request yet. Try `cluster chat`.")));
  const arrival = (request) => request.stages[0][1];
  // The axis fits the rows in view, so that an old or a long request does not squeeze them.
  const top = Math.min(Math.floor(byId("timeline").scrollTop / ROW_PX), requests.length - 1);
  const inView = requests.toReversed().slice(top, top + ROWS_IN_VIEW);
  const first = Math.min(...inView.map(arrival));
  const zeroOf = (request) => (isAligned ? arrival(request) : first);
  const length = Math.max(...inView.map((request) => (request.ended_at ?? now) - zeroOf(request)));
  const share = (seconds) => `${(100 * seconds) / length}%`;
  const rows = requests.toReversed().map((request) => {
    const bars = spansOf(request, now).map(({ stage, from, to }) =>
      html("i", { class: stage, title: `${stage}: ${duration(to - from)}`, style: { left: share(from - zeroOf(request)), width: share(to - from) } }));
    const name = html("button", { title: "Show how to follow it in the logs" }, request.id.slice(0, 8));
    const [outcome, color] = OUTCOMES[request.outcome];
    const figures = [
      request.prompt_tokens,
      request.output_tokens + (request.choices > 1 ? ` in ${request.choices}` : ""),
      duration(request.first_token_at && request.first_token_at - arrival(request)),
      duration((request.ended_at ?? now) - arrival(request)),
    ];
    return html(
      "tr",
      { "data-id": request.id, class: request.id === chosenRequest ? "chosen" : "" },
      html("td", {}, name),
      html("td", { class: "dim" }, request.workers.join(" → ")),
      ...figures.map((figure) => html("td", { class: "number" }, String(figure))),
      html("td", {}, span(color, outcome), span("warn", request.resumes ? `, resumed${request.resumes > 1 ? ` ${request.resumes}×` : ""}` : "")),
      html("td", { class: "track" }, html("div", {}, ...bars)),
    );
  });
  const [from, to] = isAligned ? ["0", duration(length)] : [clock(first), clock(first + length)];
  const axis = html("div", {}, html("span", {}, from), html("span", { style: { right: 0 } }, to));
  const head = html(
    "tr",
    {},
    ...["request", "route"].map((title) => html("th", {}, title)),
    ...["prompt", "output", "first token", "total"].map((title) => html("th", { class: "number" }, title)),
    html("th", {}, "state"),
    html("th", { class: "track" }, axis),
  );
  const focused = document.activeElement.closest("#timeline tr")?.dataset.id;
  byId("timeline").replaceChildren(html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows)));
  rows.find((row) => row.dataset.id === focused)?.querySelector("button").focus({ preventScroll: true });
}
