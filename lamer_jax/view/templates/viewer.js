const form = document.querySelector("form");
const trials = [...document.querySelectorAll("template")];
const [previous, next, place] = ["previous", "next", "trial"].map(id => document.getElementById(id));
let position = 0;

function show(wanted) {
  const filters = [...form.querySelectorAll("select")].filter(filter => filter.value);
  const found = trials.filter(trial => filters.every(f => trial.dataset[f.name] === f.value));
  position = wanted;
  place.replaceChildren(found.length ? found[position].content.cloneNode(true) : "");
  form.querySelector("output").textContent =
    found.length ? `${position + 1} of ${found.length}` : "No trial matches.";
  previous.disabled = position === 0;
  next.disabled = position + 1 >= found.length;
}

form.addEventListener("change", () => show(0));
previous.addEventListener("click", () => show(position - 1));
next.addEventListener("click", () => show(position + 1));
show(0);
