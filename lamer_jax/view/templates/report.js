// Shows one view at a time, and prepares each when it is first chosen.

// The other views are plain HTML, and need no preparation.
const OPENERS = { curves: openCurves, trials: openTrials };
const updaters = {}; // for each opened view, a promise of the function that updates it
const tabs = [...document.querySelectorAll("nav button")];

async function showChosenView() {
  const view = (tabs.find(tab => tab.value === chosen("view")) ?? tabs[0]).value;
  ChartPointer.active?.hide();
  for (const tab of tabs) {
    tab.ariaCurrent = tab.value === view;
    document.getElementById(tab.value).hidden = tab.value !== view;
  }
  if (!Object.hasOwn(OPENERS, view)) return;
  updaters[view] ??= OPENERS[view](document.getElementById(view));
  const update = await updaters[view];
  update();
}

for (const tab of tabs) tab.addEventListener("click", () => choose({ view: tab.value }));
addEventListener("hashchange", showChosenView);
showChosenView();
