// Lets the reader read values off a chart with the mouse, a finger or the keys, and zoom into it.

const SHORTEST_DRAG = 8; // in pixels; a shorter drag is a click
const READOUT_GAP = 14; // in pixels, between the pointer and the values

class ChartPointer {
  static active = null; // the pointer whose values are shown

  // `plot` is the element that holds the chart's picture.
  constructor(plot) {
    this.plot = plot;
    this.rule = element("div", { className: "rule", hidden: true });
    this.selection = element("div", { className: "selection", hidden: true });
    this.dragStart = null;
    this.setChart([], null);
    plot.append(this.rule, this.selection);
    plot.addEventListener("pointerdown", event => this.press(event));
    plot.addEventListener("pointermove", event => this.move(event));
    plot.addEventListener("pointerup", event => this.release(event));
    plot.addEventListener("keydown", event => this.pressKey(event));
    plot.addEventListener("dblclick", resetZoom);
    plot.addEventListener("blur", () => this.hide());
    // The browser cancels a touch when it turns into a scroll.
    plot.addEventListener("pointercancel", () => this.hide());
    // The values stay after a tap, because the finger may have covered them.
    plot.addEventListener("pointerleave", event => {
      if (event.pointerType !== "touch") this.hide();
    });
  }

  // Takes the curves and the frame of a new picture. See `drawCurves`.
  setChart(curves, frame) {
    this.hide();
    this.curves = curves;
    this.frame = frame;
    this.steps = loggedSteps(curves);
    this.index = this.steps.length - 1; // of the marked step
  }

  press(event) {
    if (!this.frame) return;
    if (event.pointerType === "mouse" && event.button === 0) {
      this.dragStart = event.clientX;
      this.plot.setPointerCapture(event.pointerId);
    }
    this.move(event);
  }

  move(event) {
    if (!this.frame) return;
    this.index = this.nearestIndex(event.clientX);
    this.show({ x: event.clientX, y: event.clientY, above: event.pointerType === "touch" });
    if (this.dragStart !== null) {
      const left = Math.min(this.dragStart, event.clientX) - this.plot.getBoundingClientRect().left;
      this.selection.style.left = `${left}px`;
      this.selection.style.width = `${Math.abs(event.clientX - this.dragStart)}px`;
      this.selection.hidden = false;
    }
  }

  // Zooms to the logged steps nearest to the two ends of a drag.
  release(event) {
    const start = this.dragStart;
    this.dragStart = null;
    this.selection.hidden = true;
    if (start === null || Math.abs(event.clientX - start) < SHORTEST_DRAG) return;
    const ends = [start, event.clientX].map(x => this.steps[this.nearestIndex(x)]);
    if (ends[0] === ends[1]) return;
    choose({ from: String(Math.min(...ends)), to: String(Math.max(...ends)) });
  }

  pressKey(event) {
    if (event.key === "Escape") this.hide();
    const moves = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
    const isShortcut = event.altKey || event.ctrlKey || event.metaKey;
    if (!this.frame || isShortcut || !Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    const distance = moves[event.key] * (event.shiftKey ? 10 : 1);
    this.index = clamp(this.index + distance, 0, this.steps.length - 1);
    const box = this.plot.getBoundingClientRect();
    this.show({ x: box.left + box.width * this.placeOf(this.steps[this.index]), y: box.top });
  }

  // Returns a step's horizontal place, as a fraction of the picture's width.
  placeOf(step) {
    const { left, right, firstStep, lastStep } = this.frame;
    return left + ((right - left) * (step - firstStep)) / (lastStep - firstStep);
  }

  // Returns the index of the logged step that is nearest to a place in the window.
  nearestIndex(clientX) {
    const box = this.plot.getBoundingClientRect();
    const place = (clientX - box.left) / box.width;
    const distance = i => Math.abs(this.placeOf(this.steps[i]) - place);
    let nearest = 0;
    for (let i = 1; i < this.steps.length; i++) {
      if (distance(i) < distance(nearest)) nearest = i;
    }
    return nearest;
  }

  // Marks the current step, and shows its values near `point`.
  show(point) {
    if (ChartPointer.active !== this) ChartPointer.active?.hide();
    ChartPointer.active = this;
    const step = this.steps[this.index];
    this.rule.style.left = `${100 * this.placeOf(step)}%`;
    this.rule.hidden = false;
    showReadout(step, this.curves, point);
  }

  hide() {
    this.dragStart = null;
    this.rule.hidden = true;
    this.selection.hidden = true;
    if (ChartPointer.active !== this) return;
    ChartPointer.active = null;
    document.getElementById("readout").hidden = true;
  }
}

function resetZoom() {
  if (chosen("from") || chosen("to")) choose({ from: "", to: "" });
}

// Shows each curve's value at a step, the highest first, in a box that stays inside the window.
function showReadout(step, curves, { x, y, above }) {
  const points = curves.map(curve => ({ curve, i: curve.steps.indexOf(step) }));
  const logged = points.filter(({ i }) => i >= 0);
  logged.sort((a, b) => b.curve.values[b.i] - a.curve.values[a.i]);
  const rows = logged.map(({ curve, i }) => readoutRow(curve, i, curves.length > 1));
  const readout = document.getElementById("readout");
  readout.replaceChildren(element("b", {}, `step ${step}`), ...rows);
  readout.hidden = false;

  const { width, height } = readout.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsOnTheRight = x + READOUT_GAP + width <= clientWidth;
  const left = fitsOnTheRight ? x + READOUT_GAP : x - READOUT_GAP - width;
  const top = above ? y - 2 * READOUT_GAP - height : y + READOUT_GAP;
  readout.style.left = `${scrollX + clamp(left, 0, clientWidth - width)}px`;
  readout.style.top = `${scrollY + clamp(top, 0, clientHeight - height)}px`;
}

function readoutRow(curve, i, withName) {
  let text = String(rounded(curve.values[i], 6));
  if (withName) text = `${curve.name}: ${text}`;
  if (curve.low) {
    const kind = curve.seeds > 1 ? "seeds" : "95%";
    text += ` (${kind}: ${rounded(curve.low[i], 3)} to ${rounded(curve.high[i], 3)})`;
  }
  return element("div", {}, lineSample(curve), text);
}

// The keys also move the values of a chart that is only pointed at, and has no focus.
addEventListener("keydown", event => {
  const isForAnotherElement = event.target.matches("input, select, .plot");
  if (!isForAnotherElement) ChartPointer.active?.pressKey(event);
});

addEventListener("pointerdown", event => {
  if (!event.target.closest(".plot")) ChartPointer.active?.hide();
});
