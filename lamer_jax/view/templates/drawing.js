// Draws curves with Bokeh. This is the only file that uses it.
//
// Bokeh draws off the screen, and the page keeps only the resulting SVG. A live Bokeh plot would
// capture swipes, and would be blank on paper because it redraws too late for the printer.

const AXIS_TEXT = "#333333"; // On the page, the style sheet replaces this with the theme's colour.
const AXIS_LINE = "#888888";
const MOST_MARKED_POINTS = 30; // A curve with more points gets no dots.

// Returns a promise of `{svg, frame}`. The frame has the plotting area's edges as fractions of the
// picture's width (`left`, `right`), and the steps at those edges (`firstStep`, `lastStep`).
// A `label` makes a picture that stands alone: it names both axes, and has a legend.
async function drawCurves(curves, { width, height, label }) {
  const plot = emptyPlot(curves, width, height);
  // Many bands on top of each other would hide the lines, so they get fainter.
  const opacity = Math.min(0.15, 0.6 / curves.length);
  for (const curve of curves) addBand(plot, curve, opacity);
  const lines = curves.map(curve => addLine(plot, curve));
  if (label) addLabels(plot, label, curves, lines);

  const stage = element("div", { className: "stage" });
  document.body.append(stage);
  const view = await Bokeh.Plotting.show(plot, stage);
  await view.ready;
  const svg = view.export("svg").ctx.get_svg();
  // Bokeh writes each text twice. The second is an outline, which these charts do not show.
  for (const outline of svg.querySelectorAll('text[fill="none"]')) outline.remove();
  const usedWidth = label ? widthOfTexts(svg, stage) : view.bbox.width;
  svg.setAttribute("width", usedWidth);
  svg.setAttribute("viewBox", `0 0 ${usedWidth} ${view.bbox.height}`);
  const frame = {
    left: view.frame.bbox.left / usedWidth,
    right: view.frame.bbox.right / usedWidth,
    firstStep: plot.x_range.start,
    lastStep: plot.x_range.end,
  };

  // Bokeh keeps a list of its documents, which would hold on to every plot's data.
  Bokeh.documents.splice(Bokeh.documents.indexOf(plot.document), 1);
  view.remove();
  stage.remove();
  return { svg, frame };
}

// Returns the width that holds all texts of a picture. Bokeh leaves too much room after a legend.
function widthOfTexts(svg, stage) {
  stage.append(svg);
  const ends = [...svg.querySelectorAll("text")].map(text => text.getBoundingClientRect().right);
  const margin = 16;
  return Math.ceil(Math.max(...ends) - svg.getBoundingClientRect().left) + margin;
}

function emptyPlot(curves, width, height) {
  const first = Math.min(...curves.map(curve => curve.steps[0]));
  const last = Math.max(...curves.map(curve => curve.steps.at(-1)));
  const margin = (last - first) * 0.03 || 1;
  const plot = Bokeh.Plotting.figure({
    width,
    height,
    x_range: new Bokeh.Range1d({ start: first - margin, end: last + margin }),
    output_backend: "svg",
    tools: [],
    toolbar_location: null,
    min_border_right: 16,
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: null,
  });
  plot.y_range.default_span = 0.2; // This is the height of the axis around a flat curve.
  for (const axis of [...plot.below, ...plot.left]) {
    axis.setv({
      major_label_text_color: AXIS_TEXT,
      axis_line_color: AXIS_LINE,
      major_tick_line_color: AXIS_LINE,
      minor_tick_line_color: null,
    });
  }
  plot.below[0].ticker.min_interval = 1;
  for (const grid of plot.center) grid.setv({ grid_line_color: AXIS_LINE, grid_line_alpha: 0.2 });
  return plot;
}

// Adds a curve's band, if it has one. The band of a single point is a vertical line.
function addBand(plot, { steps, low, high, colour }, opacity) {
  if (!low) return;
  if (steps.length > 1) {
    plot.varea({ x: steps, y1: low, y2: high, fill_color: colour, fill_alpha: opacity });
  } else {
    plot.segment({ x0: steps, x1: steps, y0: low, y1: high, line_color: colour });
  }
}

// Adds a curve's line, and returns its renderer.
function addLine(plot, { steps, values, colour, dashes }) {
  if (steps.length <= MOST_MARKED_POINTS) {
    plot.scatter({ x: steps, y: values, color: colour, size: 4 });
  }
  const line_width = steps.length > 1000 ? 1 : 1.5;
  return plot.line({ x: steps, y: values, line_color: colour, line_dash: dashes, line_width });
}

// Names the axes and adds a legend, which makes the plot larger.
function addLabels(plot, label, curves, lines) {
  const style = { axis_label_text_font_style: "normal", axis_label_text_color: AXIS_TEXT };
  plot.below[0].setv({ axis_label: "training step", ...style });
  // Bokeh would read a plain string between dollar signs as a formula.
  plot.left[0].setv({ axis_label: new Bokeh.PlainText({ text: label }), ...style });
  const items = curves.map(
    (curve, i) => new Bokeh.LegendItem({ label: { value: curve.name }, renderers: [lines[i]] }),
  );
  const legend = new Bokeh.Legend({
    items,
    location: "top_left",
    border_line_color: null,
    background_fill_color: null,
  });
  plot.add_layout(legend, "right");
  // Bokeh keeps a fixed plotting area, and adds the room for the labels and the legend to it.
  const frame_height = Math.max(plot.height, 23 * curves.length + 20);
  plot.setv({ frame_width: plot.width, frame_height, width: null, height: null });
}
