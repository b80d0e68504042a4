// Turns the data of `series.py` into the curves that the reader has asked for.
//
// A curve has its arm's `name`, `colour`, `dashes` and `seeds`, and the arrays `steps` and
// `values`. If it has a band, it also has the arrays `low` and `high`.

// Returns the choices that affect how one metric is drawn.
function curveChoices(metric) {
  const [from, to] = ["from", "to"].map(name => Number.parseFloat(chosen(name)));
  const smoothing = Math.max(Number.parseInt(chosen("mean")) || 1, 1);
  return {
    from: Number.isFinite(from) ? from : -Infinity,
    to: Number.isFinite(to) ? to : Infinity,
    smoothing: metric.startsWith("eval/") ? 1 : smoothing,
    hiddenArms: chosenList("hide").map(Number),
  };
}

// Returns a chart's curves, without hidden arms and without the steps outside the zoom.
function curvesOf(chart, data, choices) {
  const curves = [];
  for (const line of chart.lines) {
    if (choices.hiddenArms.includes(line.arm)) continue;
    const allSteps = data.axes[line.axis];
    const inZoom = (_, i) => choices.from <= allSteps[i] && allSteps[i] <= choices.to;
    const rows = line.values.map(row => trailingMeans(row, choices.smoothing).filter(inZoom));
    const [values, low, high] = rows;
    const steps = allSteps.filter(inZoom);
    if (steps.length) curves.push({ ...data.arms[line.arm], steps, values, low, high });
  }
  return curves;
}

// Replaces each value by the mean of the last `count` values.
function trailingMeans(values, count) {
  if (count === 1) return values;
  let sum = 0;
  return values.map((value, i) => {
    sum += value - (values[i - count] ?? 0);
    return sum / Math.min(i + 1, count);
  });
}

// Returns the steps at which any of the curves has a value, in order.
function loggedSteps(curves) {
  return [...new Set(curves.flatMap(curve => curve.steps))].sort((a, b) => a - b);
}

// Returns a note on how a chart's points differ from the logged values, or "" if they do not.
function processingNote(chart, choices) {
  const notes = [];
  const every = Math.max(...chart.lines.map(line => line.every));
  if (every > 1) notes.push(`one step in ${every}`);
  if (choices.smoothing > 1) notes.push(`means of the last ${choices.smoothing} points`);
  return notes.join(", ");
}

function bandName(curve) {
  return curve.seeds > 1 ? "range of the seeds" : "95% interval";
}

// Rounds all but whole numbers to some significant digits.
function rounded(value, digits) {
  return Number.isInteger(value) ? value : Number(value.toPrecision(digits));
}
