// Saves a chart as SVG, PNG or CSV. Each holds what the chart shows: its zoom, arms and smoothing.

const SAVED_SIZE = { width: 460, height: 280 }; // of the plotting area, in pixels
const PNG_SCALE = 3;

// `note` says how the points differ from the logged values, if they do.
async function saveChart(format, metric, curves, note) {
  const label = note ? `${metric} (${note})` : metric;
  let file;
  if (format === "csv") {
    file = new Blob([asCsv(label, curves)], { type: "text/csv" });
  } else {
    const { svg } = await drawCurves(curves, { ...SAVED_SIZE, label });
    file = new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
    if (format === "png") file = await asPng(file);
  }
  const name = metric.replace(/[^\w@-]+/g, "_");
  const href = URL.createObjectURL(file);
  element("a", { href, download: `${name}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Returns a promise of an SVG file as a PNG file with a white background.
async function asPng(svgFile) {
  const image = element("img", { src: URL.createObjectURL(svgFile) });
  await image.decode();
  const [width, height] = [image.width * PNG_SCALE, image.height * PNG_SCALE];
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  URL.revokeObjectURL(image.src);
  return new Promise(resolve => canvas.toBlob(resolve));
}

// Returns CSV text with a line for each arm and step.
function asCsv(label, curves) {
  const rows = [["arm", "seeds", "metric", "step", "value", "low", "high", "band"]];
  for (const curve of curves) {
    curve.steps.forEach((step, i) => {
      const band = curve.low ? [curve.low[i], curve.high[i], bandName(curve)] : ["", "", ""];
      rows.push([curve.name, curve.seeds, label, step, curve.values[i], ...band]);
    });
  }
  return rows.map(row => `${row.map(csvCell).join(",")}\n`).join("");
}

// Like `as_cell` in `studies/tables.py`, this puts an apostrophe before a text that a spreadsheet
// would take for a formula.
function csvCell(value) {
  if (typeof value === "number") return rounded(value, 6);
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
  return /[",;\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
