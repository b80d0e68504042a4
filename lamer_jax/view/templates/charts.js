// Returns the function that shows the charts. Each is drawn when it comes into view.
async function openCurves(section) {
  const [data, library] = await Promise.all([unpack("curves").then(JSON.parse), unpack("plotly")]);
  document.head.append(element("script", { textContent: library }));
  const [search, mean] = section.querySelectorAll("input, select");
  const DASHES = { solid: "solid", dashed: "dash", dotted: "dot" };
  // Plotly reads tags and %{…} in its texts.
  const literal = text => text.replace(/[&<>%]/g, character => `&#${character.charCodeAt(0)};`);

  function trailingMeans(values, width) {
    let sum = 0;
    return values.map((value, i) => (sum += value - (values[i - width] ?? 0)) / Math.min(i + 1, width));
  }

  function traces({ arm, axis, values }, width) {
    const { name, colour, dashes, seeds } = data.arms[arm], x = data.axes[axis];
    const [y, low, high] = width > 1 ? values.map(row => trailingMeans(row, width)) : values;
    const label = data.arms.length > 1 ? `${literal(name.length > 32 ? `…${name.slice(-31)}` : name)}: ` : "";
    const band = low ? ` (${seeds > 1 ? "seeds" : "95%"}: %{customdata[0]:.3~g} to %{customdata[1]:.3~g})` : "";
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    const line = {
      x, y,
      mode: x.length < 30 ? "lines+markers" : "lines",
      line: { color: colour, dash: DASHES[dashes], width: 1.5 },
      marker: { size: 4 },
      customdata: low?.map((value, i) => [value, high[i]]),
      hovertemplate: `${label}%{y:.6~g}${band}<extra></extra>`,
    };
    return low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${colour}33` }, line] : [line];
  }

  function draw(figure) {
    const { metric, lines } = figure.chart, style = getComputedStyle(document.body);
    const [text, grid, ground] = ["--text", "--line", "--shade"].map(name => style.getPropertyValue(name));
    const width = (!metric.startsWith("eval/") && Number(mean.value)) || 1;
    const drawn = `${width} ${text}`;
    if (figure.drawn === drawn) return;
    figure.drawn = drawn;
    const every = Math.max(...lines.map(line => line.every));
    figure.querySelector(".note").textContent = [
      every > 1 && `one step in ${every}`,
      width > 1 && `means of the last ${width} points`,
      lines.every(line => !line.values[0].length) && "no value yet",
    ].filter(Boolean).join(", ");
    const axis = { gridcolor: grid, zerolinecolor: grid, automargin: true, exponentformat: "SI" };
    Plotly.react(figure.querySelector(".plot"), lines.flatMap(line => traces(line, width)), {
      margin: { l: 44, r: 10, t: 6, b: 24 },
      font: { color: text, size: 11 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { bgcolor: ground, bordercolor: grid },
      xaxis: { ...axis, hoverformat: "d", unifiedhovertitle: { text: "step %{x}" } },
      yaxis: { ...axis, exponentformat: "e", rangemode: metric.includes("pass") ? "tozero" : "normal" },
    }, { displayModeBar: false, responsive: true });
  }

  const inView = new Set();
  const watcher = new IntersectionObserver(entries => {
    for (const { target, isIntersecting } of entries) isIntersecting ? inView.add(target) : inView.delete(target);
    redraw();
  });
  async function redraw() {
    for (const figure of inView) {
      if (!figure.hidden && !section.hidden) draw(figure);
      await new Promise(resume => setTimeout(resume));
    }
  }
  const figures = data.charts.map(chart => {
    const figure = element("figure", { chart }), caption = element("figcaption", { textContent: `${chart.metric} ` });
    caption.append(element("span", { className: "note" }));
    figure.append(caption, element("div", { className: "plot" }));
    watcher.observe(figure);
    return figure;
  });
  section.querySelector(".charts").append(...figures);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  search.addEventListener("input", () => choose({ metric: search.value }, false));
  mean.addEventListener("change", () => choose({ mean: mean.value }));

  return () => {
    if (search.value !== chosen("metric")) search.value = chosen("metric");
    mean.value = chosen("mean");
    const words = search.value.toLowerCase().split(/[\s,]+/).filter(Boolean);
    for (const figure of figures) {
      figure.hidden = words.length > 0 && !words.some(word => figure.chart.metric.toLowerCase().includes(word));
    }
    section.querySelector("output").textContent = `${figures.filter(f => !f.hidden).length} of ${figures.length}`;
    redraw();
  };
}
