// Returns the function that shows the charts. Each is drawn when it comes into view.
async function openCurves(section) {
  const [data, library] = await Promise.all([unpack("curves").then(JSON.parse), unpack("library")]);
  document.head.append(element("script", { textContent: library }));
  const [search, mean] = section.querySelectorAll("input, select");

  function trailingMeans(values, width) {
    let sum = 0;
    return values.map((value, i) => (sum += value - (values[i - width] ?? 0)) / Math.min(i + 1, width));
  }

  function curve({ arm, axis, values }, width) {
    const [y, low, high] = width > 1 ? values.map(row => trailingMeans(row, width)) : values;
    return { ...data.arms[arm], x: data.axes[axis], y, low, high };
  }

  // The logged step that is nearest to the pointer, and each arm's value there.
  function point(curves, at, readout) {
    const step = curves.flatMap(each => each.x).reduce((a, b) => Math.abs(b - at) < Math.abs(a - at) ? b : a, Infinity);
    const rows = curves.filter(each => each.x.includes(step)).map(({ name, colour, seeds, x, y, low, high }) => {
      const i = x.indexOf(step), short = (value, digits) => Number.isInteger(value) ? value : Number(value.toPrecision(digits));
      const band = low ? ` (${seeds > 1 ? "seeds" : "95%"}: ${short(low[i], 3)} to ${short(high[i], 3)})` : "";
      const row = element("div", { textContent: `${data.arms.length > 1 ? `${name}: ` : ""}${short(y[i], 6)}${band}` });
      row.style.borderLeft = `3px solid ${colour}`;
      return row;
    });
    readout.replaceChildren(element("b", { textContent: `step ${step}` }), ...rows);
    readout.hidden = !rows.length;
    return step;
  }

  async function draw(figure) {
    const { metric, lines } = figure.chart, style = getComputedStyle(document.body);
    const [text, grid] = ["--faint", "--line"].map(name => style.getPropertyValue(name));
    const width = (!metric.startsWith("eval/") && Number(mean.value)) || 1;
    if (figure.drawn === `${width} ${text}`) return;
    figure.drawn = `${width} ${text}`;
    const curves = lines.map(line => curve(line, width)), every = Math.max(...lines.map(line => line.every));
    const empty = curves.every(each => !each.x.length);
    figure.querySelector(".note").textContent = [
      every > 1 && `one step in ${every}`,
      width > 1 && `means of the last ${width} points`,
      empty && "no value yet",
    ].filter(Boolean).join(", ");
    if (empty) return;

    const plot = Bokeh.Plotting.figure({
      height: 200, sizing_mode: "stretch_width", tools: "box_zoom,reset", toolbar_location: null,
      background_fill_color: null, border_fill_color: null, outline_line_color: null,
    });
    plot.toolbar.active_drag = plot.toolbar.tools[0];
    for (const axis of [...plot.below, ...plot.left]) {
      axis.setv({ major_label_text_color: text, axis_line_color: grid, major_tick_line_color: grid, minor_tick_line_color: null });
    }
    plot.below[0].ticker.min_interval = 1;
    for (const part of plot.center) part.grid_line_color = grid;
    for (const { x, y, low, high, colour, dashes } of curves) {
      if (low) plot.varea({ x, y1: low, y2: high, fill_color: colour, fill_alpha: 0.2 });
      plot.line({ x, y, line_color: colour, line_dash: dashes, line_width: x.length > 1000 ? 1 : 1.5 });
      if (x.length < 30) plot.scatter({ x, y, color: colour, size: 4 });
    }
    const rule = new Bokeh.Span({ dimension: "height", line_color: text, visible: false });
    const readout = figure.querySelector(".readout");
    plot.add_layout(rule);
    for (const name of ["mousemove", "tap"]) {
      plot.on_event(name, ({ x }) => Number.isFinite(x) && rule.setv({ location: point(curves, x, readout), visible: true }));
    }
    plot.on_event("mouseleave", () => rule.visible = !(readout.hidden = true));
    plot.on_event("doubletap", () => plot.reset.emit());
    const earlier = figure.view;
    figure.view = Promise.resolve(earlier).then(view => {
      view?.remove();
      figure.querySelector(".plot").replaceChildren();
      return Bokeh.Plotting.show(plot, figure.querySelector(".plot"));
    });
    await (await figure.view).ready;
    figure.dataset.ink = text;
  }

  const inView = new Set();
  const watcher = new IntersectionObserver(entries => {
    for (const { target, isIntersecting } of entries) isIntersecting ? inView.add(target) : inView.delete(target);
    redraw();
  });
  async function redraw() {
    for (const figure of inView) {
      if (!figure.hidden && !section.hidden) await draw(figure);
      await new Promise(resume => setTimeout(resume));
    }
  }
  const figures = data.charts.map(chart => {
    const figure = element("figure", { chart }), caption = element("figcaption", { textContent: `${chart.metric} ` });
    caption.append(element("span", { className: "note" }));
    figure.append(caption, element("div", { className: "plot" }), element("div", { className: "readout", hidden: true }));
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
