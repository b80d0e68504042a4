// Shows one view at a time, and unpacks each when it is first wanted.
const OPENERS = { curves: openCurves, trials: openTrials, settings: async () => () => {} };
const opened = {};

async function show() {
  const view = Object.hasOwn(OPENERS, chosen("view")) ? chosen("view") : "curves";
  for (const button of document.querySelectorAll("nav button")) {
    button.ariaCurrent = button.value === view;
    button.onclick = () => choose({ view: button.value });
    document.getElementById(button.value).hidden = button.value !== view;
  }
  (await (opened[view] ??= OPENERS[view](document.getElementById(view))))();
}

addEventListener("hashchange", show);
show();
