// The view "Trials": the filters, the list of trials, and the chosen trial.
// `report_page.py` describes a trial's fields. Its HTML was escaped when it was rendered.

const TRIAL_FILTERS = ["run", "environment", "phase", "step", "outcome"];
const TRIAL_COLUMNS = ["title", "outcome", "attempts", "step", "phase", "environment", "run"];

// Prepares the view, and returns the function that updates it from the address.
async function openTrials(section) {
  const viewer = new TrialViewer(section, JSON.parse(await unpack("trials")));
  return () => viewer.update();
}

// Only evaluations play the same task again, so a training trial has no `task`.
function isSameTask(a, b) {
  return Boolean(a?.task) && a.task === b.task;
}

// Choosing a trial by hand ends the search for an earlier task. See `changeFilter`.
function chooseTrial(trial) {
  choose({ trial: trial.id, wanted: "" });
}

class TrialViewer {
  constructor(section, trials) {
    this.section = section;
    this.trials = trials;
    this.matches = []; // the trials that pass the filters
    this.current = undefined; // the trial that is shown
    this.rows = new Map(trials.map(trial => [trial, this.listRow(trial)]));
    this.find("tbody").append(...this.rows.values());
    for (const name of TRIAL_FILTERS) this.prepareFilter(name);
    this.menu("beside").addEventListener("change", event => {
      choose({ trial: this.current.id, beside: event.target.value });
    });
    for (const [id, offset] of [["#previous", -1], ["#next", 1]]) {
      this.find(id).addEventListener("click", () => {
        chooseTrial(this.matches[this.matches.indexOf(this.current) + offset]);
      });
    }
  }

  find(selector) {
    return this.section.querySelector(selector);
  }

  menu(name) {
    return this.find(`select[name=${name}]`);
  }

  byId(id) {
    return this.trials.find(trial => trial.id === id);
  }

  // Returns the trials that pass the named filters.
  passing(filters) {
    const values = filters.map(name => [name, this.menu(name).value]);
    return this.trials.filter(trial =>
      values.every(([name, value]) => !value || trial[name] === value),
    );
  }

  listRow(trial) {
    const cells = TRIAL_COLUMNS.map(name =>
      element("td", { className: `column-${name}` }, trial[name]),
    );
    // The button makes the row reachable with the keyboard. Its click goes on to the row.
    cells[0].replaceChildren(button(trial.title, null));
    cells[1].classList.toggle("up", trial.outcome.startsWith("won"));
    return element("tr", { onclick: () => chooseTrial(trial) }, ...cells);
  }

  prepareFilter(name) {
    const values = [...new Set(this.trials.map(trial => trial[name]))].filter(Boolean);
    values.sort(new Intl.Collator("en", { numeric: true }).compare);
    const menu = this.menu(name);
    menu.append(new Option("any", ""), ...values.map(value => new Option(value, value)));
    menu.addEventListener("change", () => this.changeFilter(name));
    if (values.length < 2 && ["run", "environment"].includes(name)) {
      menu.parentElement.hidden = true;
      for (const cell of this.section.querySelectorAll(`.column-${name}`)) cell.hidden = true;
    }
  }

  // Applies a filter's new value, and stays with the current task if possible.
  //
  // A change of step or run follows the task even if its outcome there fails the outcome filter.
  // If the task is not logged there, the choice `wanted` remembers it for the next change.
  changeFilter(name) {
    const followsTask = name === "step" || name === "run";
    const wanted = (followsTask && this.byId(chosen("wanted"))) || this.current;
    const filters = TRIAL_FILTERS.filter(filter => !followsTask || filter !== "outcome");
    const candidates = this.passing(filters);
    const sameTask = candidates.filter(trial => isSameTask(wanted, trial));
    const kept =
      candidates.find(trial => trial === wanted) ??
      sameTask.find(trial => trial.run === wanted.run) ??
      sameTask.find(trial => trial.step === wanted.step) ??
      sameTask[0];
    const isMissing = followsTask && !kept && wanted?.task;
    choose({ [name]: this.menu(name).value, trial: kept?.id, wanted: isMissing ? wanted.id : "" });
  }

  update() {
    for (const name of TRIAL_FILTERS) {
      const menu = this.menu(name);
      menu.value = chosen(name);
      if (menu.selectedIndex < 0) menu.value = "";
    }
    this.matches = this.passing(TRIAL_FILTERS);
    this.current = this.byId(chosen("trial")) ?? this.matches[0];
    const position = this.matches.indexOf(this.current);
    const count = this.matches.length;
    this.find("output").textContent =
      position < 0 ? `Matching trials: ${count}` : `${position + 1} of ${count}`;
    this.find("#previous").disabled = position <= 0;
    this.find("#next").disabled = position + 1 >= count;
    const notice = this.notice();
    Object.assign(this.find("#trial-notice"), { textContent: notice, hidden: !notice });
    this.find("#trial").innerHTML = this.current?.html ?? "";
    this.updateList();
    this.updateBeside();
  }

  // Returns why the shown trial may not be the one that the reader expects, or "".
  notice() {
    if (chosen("trial") && !this.byId(chosen("trial"))) {
      return "The trial in the address is not on this page.";
    }
    const wanted = this.byId(chosen("wanted"));
    if (wanted) {
      return `The page lacks "${wanted.title}" here. Choose another step or run to return to it.`;
    }
    if (!this.current) return "No trial matches the filters.";
    if (!this.matches.includes(this.current)) {
      return `This is the same task, but its outcome here is "${this.current.outcome}".`;
    }
    return "";
  }

  updateList() {
    const listed = new Set(this.matches);
    for (const [trial, row] of this.rows) {
      row.hidden = !listed.has(trial);
      row.ariaCurrent = trial === this.current;
    }
    if (!listed.has(this.current)) return;
    // `scrollIntoView` would also scroll the page, away from the trial that is being read.
    const list = this.find(".trial-list");
    const row = this.rows.get(this.current);
    const rowAtBottom = row.offsetTop + row.offsetHeight - list.clientHeight;
    const rowAtTop = row.offsetTop - this.find("thead").offsetHeight;
    list.scrollTop = clamp(list.scrollTop, rowAtBottom, rowAtTop);
  }

  // Offers the same task at other steps and in other runs, and shows the chosen one.
  updateBeside() {
    const hasOneRun = this.menu("run").parentElement.hidden;
    const place = trial => (hasOneRun ? `step ${trial.step}` : `${trial.run}, step ${trial.step}`);
    const others = this.trials.filter(
      trial => trial !== this.current && isSameTask(this.current, trial),
    );
    const other = others.find(trial => place(trial) === chosen("beside"));
    const options = others.map(trial => new Option(`this task at ${place(trial)}`, place(trial)));
    const menu = this.menu("beside");
    menu.replaceChildren(new Option("nothing", ""), ...options);
    menu.value = other ? place(other) : "";
    menu.disabled = !others.length;
    Object.assign(this.find("#beside"), { innerHTML: other?.html ?? "", hidden: !other });
  }
}
