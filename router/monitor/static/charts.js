// The line charts. Pointing at one reads all of them at that time.

const CHARTS = [
  { title: "Time to first token", format: duration, series: [["first_token_p50_s", "p50", "prefill"], ["first_token_p95_s", "p95", "transfer"]] },
  { title: "Gap between tokens", format: duration, series: [["gap_p50_s", "p50", "decode"], ["gap_p99_s", "p99", "transfer"]] },
  { title: "Tokens a second", format: number, series: [["prompt_tokens_per_s", "prompt", "prefill"], ["output_tokens_per_s", "output", "decode"]] },
  { title: "Requests", format: number, series: [["running", "running", "decode"], ["waiting", "waiting", "transfer"]], least: 2 },
];
const PLOT = { left: 48, top: 6, bottom: 120 };
let pointedShare = null; // The pointer is this far along the time axis.

function makeCharts(redraw) {
  for (const chart of CHARTS) {
    chart.legend = html("span", { class: "legend" });
    chart.plot = svg("svg", { role: "img", "aria-label": chart.title });
    chart.plot.onpointermove = (event) => {
      const box = chart.plot.getBoundingClientRect();
      pointedShare = Math.max((event.clientX - box.left - PLOT.left) / (box.width - PLOT.left), 0);
      redraw();
    };
    chart.plot.onpointerleave = () => { pointedShare = null; redraw(); };
    byId("charts").append(html("div", { class: "panel" }, html("h2", {}, chart.title, chart.legend), chart.plot));
  }
}

// A pooling model has no tokens after the first, which stands for a request's whole result.
function adaptChartsToPooling() {
  const [firstToken, gap] = CHARTS.map((chart) => chart.plot.parentElement);
  firstToken.querySelector("h2").firstChild.textContent = "Latency";
  gap.style.display = "none";
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999999);
}

function drawCharts(samples, now, spanS) {
  const start = now - spanS;
  const shown = samples.filter((sample) => sample.at >= start);
  const read = pointedShare === null ? shown.at(-1) : shown.find((s) => s.at >= start + pointedShare * spanS) ?? shown.at(-1);
  for (const { plot, legend, series, format, least = 0 } of CHARTS) {
    const width = plot.clientWidth;
    const most = roundUp(Math.max(least, ...shown.flatMap((s) => series.map(([key]) => s[key] ?? 0))) || 1);
    const x = (at) => PLOT.left + ((width - PLOT.left) * (at - start)) / spanS;
    const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * value) / most;
    const marks = [0, most / 2, most].flatMap((value) => [
      svg("line", { x1: PLOT.left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
    ]);
    marks.push(svg("text", { x: PLOT.left, y: 137 }, clock(start)), svg("text", { x: width, y: 137, "text-anchor": "end" }, clock(now)));
    for (const [key, , color] of series.toReversed()) {
      // A second without a value breaks the line. "h0" leaves a dot where a value stands alone.
      const steps = shown.map((sample, index) => {
        if (sample[key] === null) return "";
        const before = shown[index - 1];
        const joins = before && before[key] !== null && sample.at - before.at < 3;
        return `${joins ? "L" : "M"}${x(sample.at).toFixed(1)} ${y(sample[key]).toFixed(1)}h0`;
      });
      marks.push(svg("path", { class: color, d: steps.join(""), "data-series": key }));
    }
    const isPointed = read && pointedShare !== null;
    if (isPointed) marks.push(svg("line", { class: "cursor", x1: x(read.at), x2: x(read.at), y1: PLOT.top, y2: PLOT.bottom }));
    plot.replaceChildren(...marks);
    legend.replaceChildren(
      ...series.map(([key, label, color]) => swatch(color, `${label} ${read ? format(read[key]) : "–"}`)),
      isPointed ? clock(read.at) : "",
    );
  }
}
