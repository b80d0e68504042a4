// One metric's chart: its caption, its picture and the buttons that save it.

const CHART_HEIGHT = 200; // in pixels

class Chart {
  // `chart` is one of `data.charts`, as `series.py` makes them.
  constructor(chart, data) {
    this.chart = chart;
    this.data = data;
    this.metric = chart.metric;
    this.drawnFor = null; // what the present picture depends on

    this.note = element("span", { className: "note" });
    this.picture = element("div", { className: "picture" });
    this.plot = element("div", { className: "plot", tabIndex: 0, role: "group" }, this.picture);
    this.plot.ariaLabel = `Chart of ${this.metric}. The left and right arrow keys read its values.`;
    this.pointer = new ChartPointer(this.plot);
    this.buttons = ["svg", "png", "csv"].map(format => this.saveButton(format));
    const caption = element(
      "figcaption",
      {},
      element("span", { className: "metric" }, this.metric),
      element("span", { className: "save" }, ...this.buttons),
    );
    this.figure = element("figure", {}, caption, this.plot, this.note);
    this.figure.dataset.metric = this.metric;
  }

  saveButton(format) {
    const save = button(format.toUpperCase(), () => {
      const choices = curveChoices(this.metric);
      const curves = curvesOf(this.chart, this.data, choices);
      saveChart(format, this.metric, curves, processingNote(this.chart, choices));
    });
    save.title = `Save ${this.metric} as ${format.toUpperCase()}`;
    return save;
  }

  // Returns a text that changes whenever the picture has to.
  dependencies() {
    return JSON.stringify([this.plot.clientWidth, curveChoices(this.metric)]);
  }

  needsDrawing() {
    const isShown = !this.figure.closest("[hidden], details:not([open])");
    return isShown && this.drawnFor !== this.dependencies();
  }

  isInWindow() {
    const { top, bottom } = this.figure.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  }

  async draw() {
    this.drawnFor = this.dependencies();
    const choices = curveChoices(this.metric);
    const curves = curvesOf(this.chart, this.data, choices);
    this.note.textContent = processingNote(this.chart, choices);
    for (const save of this.buttons) save.disabled = !curves.length;
    if (!curves.length) {
      this.picture.replaceChildren("The chosen arms and steps have no value.");
      this.pointer.setChart([], null);
      return;
    }
    const size = { width: this.plot.clientWidth, height: CHART_HEIGHT };
    const { svg, frame } = await drawCurves(curves, size);
    this.picture.replaceChildren(svg);
    this.pointer.setChart(curves, frame);
  }
}
