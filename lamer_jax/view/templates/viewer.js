// Returns the function that shows the chosen trial. A trial's HTML was escaped when it was rendered.
async function openTrials(section) {
  const trials = JSON.parse(await unpack("trials"));
  const FILTERS = ["run", "environment", "phase", "step", "outcome"];
  const select = name => section.querySelector(`[name=${name}]`);
  const [previous, next, first, second] = ["previous", "next", "trial", "beside"].map(id => document.getElementById(id));
  const matching = () => trials.filter(trial => FILTERS.every(name => ["", trial[name]].includes(select(name).value)));
  const sameTask = (a, b) => a && a.task && a.task === b.task;
  let current, found;

  for (const name of FILTERS) {
    const values = [...new Set(trials.map(trial => trial[name]))].filter(Boolean);
    values.sort(new Intl.Collator("en", { numeric: true }).compare);
    select(name).append(new Option("any", ""), ...values.map(value => new Option(value, value)));
    select(name).parentElement.hidden = values.length < 2 && ["run", "environment"].includes(name);
    select(name).addEventListener("change", () => {
      const left = matching(), same = left.filter(trial => sameTask(current, trial));
      const kept = left.find(trial => trial === current)
        ?? same.find(trial => trial.run === current.run)
        ?? same.find(trial => trial.step === current.step)
        ?? same[0] ?? left[0];
      choose({ [name]: select(name).value, trial: kept?.id });
    });
  }
  select("beside").addEventListener("change", () => choose({ trial: current.id, beside: select("beside").value }));
  previous.addEventListener("click", () => choose({ trial: found[found.indexOf(current) - 1].id }));
  next.addEventListener("click", () => choose({ trial: found[found.indexOf(current) + 1].id }));

  return () => {
    for (const name of FILTERS) {
      select(name).value = chosen(name);
      if (select(name).selectedIndex < 0) select(name).value = "";
    }
    found = matching();
    current = found.find(trial => trial.id === chosen("trial")) ?? found[0];
    const position = found.indexOf(current), gone = chosen("trial") && current?.id !== chosen("trial");
    section.querySelector("output").textContent = current
      ? `${position + 1} of ${found.length}${gone ? ". The trial in the address is not among them." : ""}`
      : "No trial matches.";
    previous.disabled = position <= 0;
    next.disabled = position + 1 >= found.length;

    const place = trial => `${select("run").parentElement.hidden ? "" : `${trial.run}, `}step ${trial.step}`;
    const others = trials.filter(trial => trial !== current && sameTask(current, trial));
    const other = others.find(trial => place(trial) === chosen("beside"));
    select("beside").replaceChildren(new Option("nothing", ""), ...others.map(t => new Option(`this task at ${place(t)}`, place(t))));
    select("beside").value = other ? place(other) : "";
    select("beside").disabled = !others.length;
    first.innerHTML = current?.html ?? "";
    second.innerHTML = other?.html ?? "";
    second.hidden = !other;
  };
}
