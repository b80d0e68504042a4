// The view "Curves": the charts in their groups, the legend, the search and the zoom.

// Prepares the view, and returns the function that updates it from the address.
async function openCurves(section) {
  const [packed, library] = await Promise.all([unpack("curves"), unpack("library")]);
  const data = JSON.parse(packed);
  document.head.append(element("script", { textContent: library }));

  const charts = data.charts.map(chart => new Chart(chart, data));
  data.charts.forEach(({ group }, i) => {
    section.querySelector(`[data-group="${group}"] .charts`).append(charts[i].figure);
  });
  const legend = data.arms.map(legendEntry);
  section.querySelector(".legend").append(...legend);
  connectCurveControls(section);

  const drawCharts = chartDrawer(section, charts);
  addEventListener("resize", drawCharts);
  return () => {
    updateCurveControls(section);
    legend.forEach((entry, i) => (entry.ariaPressed = !chosenList("hide").includes(String(i))));
    showMatches(section);
    drawCharts();
  };
}

function legendEntry(arm, number) {
  const entry = button(arm.name, () => toggleChoice("hide", String(number)));
  entry.prepend(lineSample(arm));
  entry.title = "Hide or show this arm";
  return entry;
}

// Each control has the name of the choice that it sets.
function connectCurveControls(section) {
  for (const control of section.querySelectorAll("[name]")) {
    const isSearch = control.type === "search";
    control.addEventListener(isSearch ? "input" : "change", () => {
      choose({ [control.name]: control.value }, { replace: isSearch });
    });
  }
  section.querySelector("#reset-zoom").addEventListener("click", resetZoom);
  for (const group of section.querySelectorAll("details[data-group]")) {
    group.querySelector("summary").addEventListener("click", event => {
      event.preventDefault();
      // A search opens every group that has a match, and those groups stay open.
      if (!chosen("metric").trim()) toggleChoice("open", group.dataset.group);
    });
  }
}

function updateCurveControls(section) {
  for (const control of section.querySelectorAll("[name]")) {
    // Setting the same value again would move the caret.
    if (control.value !== chosen(control.name)) control.value = chosen(control.name);
  }
  section.querySelector("#reset-zoom").hidden = !chosen("from") && !chosen("to");
}

// Returns whether a metric's name has all words of the query. Commas separate alternatives.
function matchesSearch(metric, query) {
  const alternatives = query.toLowerCase().split(",").filter(part => part.trim());
  const hasAllWords = part => part.split(/\s+/).every(word => metric.toLowerCase().includes(word));
  return !alternatives.length || alternatives.some(hasAllWords);
}

// Shows the charts and constants that match the search, and the groups that have any.
function showMatches(section) {
  const query = chosen("metric").trim();
  const items = [...section.querySelectorAll("[data-metric]")];
  for (const item of items) item.hidden = !matchesSearch(item.dataset.metric, query);
  for (const group of section.querySelectorAll("[data-group]")) {
    group.hidden = !group.querySelector("[data-metric]:not([hidden])");
  }
  for (const group of section.querySelectorAll("details[data-group]")) {
    group.open = Boolean(query) || chosenList("open").includes(group.dataset.group);
  }
  const matches = items.filter(item => !item.hidden).length;
  section.querySelector("output").textContent = `${matches} of ${items.length} metrics`;
}

// Returns a function that brings the charts up to date, one at a time. Those in the window come
// first. The other unfolded ones follow, so that they are ready when the page is printed.
function chartDrawer(section, charts) {
  let isDrawing = false;
  return async () => {
    if (isDrawing) return;
    isDrawing = true;
    section.ariaBusy = true;
    try {
      for (;;) {
        const waiting = charts.filter(chart => chart.needsDrawing());
        if (!waiting.length) break;
        await (waiting.find(chart => chart.isInWindow()) ?? waiting[0]).draw();
        await new Promise(resume => setTimeout(resume)); // Let the browser handle input.
      }
    } finally {
      isDrawing = false;
      section.ariaBusy = false;
    }
  };
}
